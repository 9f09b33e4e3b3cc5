#include "source/selection.h"

#include <algorithm>

#include "order/hash.h"
#include "order/permutation.h"

namespace pyloader {
namespace {

class Listed final : public Choice {
 public:
  explicit Listed(Numbers rows) : Choice(rows.size()), rows_(std::move(rows)) {}

 private:
  void map(std::span<uint64_t> indices) const override {
    for (uint64_t& index : indices) index = rows_[index];
  }

  Numbers rows_;
};

class Stride final : public Choice {
 public:
  Stride(uint64_t first, int64_t step, uint64_t count) : Choice(count), first_(first), step_(step) {}

 private:
  void map(std::span<uint64_t> indices) const override {
    for (uint64_t& index : indices) index = first_ + index * step_;
  }

  uint64_t first_, step_;  // A negative step wraps round.
};

class Shares final : public Choice {
 public:
  Shares(const std::vector<Share>& shares, Boundaries taken, uint64_t key)
      : Choice(taken.total()), taken_(std::move(taken)) {
    for (uint64_t first = 0; const Share& share : shares) {
      chunks_.push_back(
          {std::exchange(first, first + share.rows), share.skipped, {share.rows, derive(key, chunks_.size())}});
    }
  }

 private:
  struct Shuffled {
    uint64_t first, skipped;
    Permutation shuffle;
  };

  void map(std::span<uint64_t> indices) const override {
    for (uint64_t& index : indices) {
      const size_t number = taken_.find(index);
      const Shuffled& chunk = chunks_[number];
      index = chunk.first + chunk.shuffle(chunk.skipped + index - taken_.start(number));
    }
  }

  Boundaries taken_;
  std::vector<Shuffled> chunks_;
};

}  // namespace

void Choice::apply(std::span<uint64_t> indices) const {
  if (!indices.empty() && std::ranges::max(indices) >= size_) throw std::out_of_range("sample index out of range");
  map(indices);
}

std::shared_ptr<Choice> choose_listed(Numbers rows) { return std::make_shared<Listed>(std::move(rows)); }

std::shared_ptr<Choice> choose_range(uint64_t first, int64_t step, uint64_t count) {
  return std::make_shared<Stride>(first, step, count);
}

std::shared_ptr<Choice> choose_shares(const std::vector<Share>& chunks, uint64_t key) {
  Boundaries taken;
  for (const Share& share : chunks) {
    if (share.skipped + share.taken > share.rows) throw std::invalid_argument("a share is larger than its chunk");
    taken.add(share.taken);
  }
  return std::make_shared<Shares>(chunks, std::move(taken), key);
}

}  // namespace pyloader
