#pragma once

#include <memory>
#include <stdexcept>
#include <vector>

#include "chunk/excerpt.h"
#include "source/source.h"

namespace pyloader {

// Several sources as one, with indices that count through them in turn.
class Mixture final : public Source {
 public:
  struct Part {
    std::shared_ptr<const Source> source;
    std::shared_ptr<const Projection> projection = {};  // To the mixture's layout. None is needed if it has that.
  };

  explicit Mixture(std::vector<Part> parts);

  uint64_t size() const override { return indices_.total(); }
  void locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
              Holds& holds) const override;
  void list_leaves(const Nodes& wanted, Leaves& leaves) const override;
  void list_needs(std::span<const uint64_t> indices, std::span<const uint64_t> variants,
                  std::vector<Need>& needs) const override;

 private:
  std::vector<Part> parts_;
  Boundaries indices_;
};

// Takes up the indices of a stream in a mixture. Python makes those rows.
class Gap final : public Source {
 public:
  explicit Gap(uint64_t size) : size_(size) {}

  uint64_t size() const override { return size_; }
  void locate(std::span<const uint64_t>, std::span<const uint64_t>, Row*, Holds&) const override {
    throw std::out_of_range("the rows of a stream cannot be indexed");
  }
  void list_leaves(const Nodes&, Leaves&) const override {}
  void list_needs(std::span<const uint64_t>, std::span<const uint64_t>, std::vector<Need>&) const override {}

 private:
  uint64_t size_;
};

}  // namespace pyloader
