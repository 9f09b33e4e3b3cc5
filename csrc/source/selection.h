#pragma once

#include <memory>
#include <span>
#include <vector>

#include "order/number_split.h"
#include "order/numbers.h"
#include "source/source.h"

namespace pyloader {

// Which rows of a source a view has, and in what order.
class Choice {
 public:
  explicit Choice(uint64_t size) : size_(size) {}
  virtual ~Choice() = default;

  uint64_t size() const { return size_; }
  // Replaces the view's indices by the source's.
  void apply(std::span<uint64_t> indices) const;
  // True only if the source's indices rise, or fall, throughout.
  virtual bool is_monotonic() const { return false; }

 private:
  virtual void map(std::span<uint64_t> indices) const = 0;

  uint64_t size_;
};

std::shared_ptr<Choice> choose_listed(Numbers rows);
std::shared_ptr<Choice> choose_range(uint64_t first, int64_t step, uint64_t count);
// Runs of evenly spaced rows. Each has a first row and a count.
std::shared_ptr<Choice> choose_runs(Numbers firsts, Numbers counts, uint64_t step);
// Row i is chosen if bit i % 64 of word i / 64 is set.
std::shared_ptr<Choice> choose_marked(Numbers words);
// Among the first `rows`.
std::shared_ptr<Choice> choose_part(NumberPart part, uint64_t rows);

// The rows of a chunk that lie, once it is shuffled, from `skipped` on.
struct Share {
  uint64_t rows, skipped, taken;
};
std::shared_ptr<Choice> choose_shares(const std::vector<Share>& chunks, uint64_t key);

class Selection final : public Source {
 public:
  Selection(std::shared_ptr<const Source> source, std::shared_ptr<const Choice> choice)
      : source_(std::move(source)), choice_(std::move(choice)) {}

  uint64_t size() const override { return choice_->size(); }
  void locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
              Holds& holds) const override {
    source_->locate(inner(indices), variants, rows, holds);
  }
  bool keeps_order() const override { return choice_->is_monotonic() && source_->keeps_order(); }
  void list_leaves(const Nodes& wanted, Leaves& leaves) const override { source_->list_leaves(wanted, leaves); }
  void list_needs(std::span<const uint64_t> indices, std::span<const uint64_t> variants,
                  std::vector<Need>& needs) const override {
    source_->list_needs(inner(indices), variants, needs);
  }

 private:
  std::vector<uint64_t> inner(std::span<const uint64_t> indices) const {
    std::vector<uint64_t> found(indices.begin(), indices.end());
    choice_->apply(found);
    return found;
  }

  std::shared_ptr<const Source> source_;
  std::shared_ptr<const Choice> choice_;
};

}  // namespace pyloader
