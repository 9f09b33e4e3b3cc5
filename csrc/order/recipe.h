#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "order/boundaries.h"
#include "order/numbers.h"
#include "order/order.h"
#include "order/striped.h"

namespace pyloader {

struct Shuffle {
  bool enabled = false;
  uint64_t lanes = 0;  // 0 for the full shuffle. The recipe says whether an order with lanes is striped or windowed.
  uint64_t seed = 0;
};

// Describes a dataset's layout, and makes its Order for any seed and epoch.
class Recipe {
 public:
  virtual ~Recipe() = default;
  // The number of samples in an epoch.
  virtual uint64_t size() const = 0;
  // All sample indices are below this.
  virtual uint64_t index_range() const { return size(); }
  virtual std::shared_ptr<const Order> order(Shuffle shuffle, uint64_t epoch) const = 0;
};

// Chunks of rows; or, with a `pack_length`, chunks of tokens that are cut into rows of that length. Its lanes are
// striped if it has the counts of the chunks' blocks, and otherwise windowed.
class ChunksRecipe final : public Recipe {
 public:
  // `by_chunk` lists the indices chunk by chunk, unless that is their own order.
  ChunksRecipe(const std::vector<uint64_t>& items, uint64_t pack_length, Numbers by_chunk = {})
      : items_{Boundaries(items), {}}, pack_length_(pack_length), by_chunk_(std::move(by_chunk)) {}
  explicit ChunksRecipe(Blocks blocks, Numbers by_chunk = {})
      : items_(std::move(blocks)), by_chunk_(std::move(by_chunk)) {}

  uint64_t size() const override { return items_.chunks.total() / std::max<uint64_t>(pack_length_, 1); }
  std::shared_ptr<const Order> order(Shuffle shuffle, uint64_t epoch) const override;

 private:
  Blocks items_;
  uint64_t pack_length_ = 0;
  Numbers by_chunk_;
};

// The rows of a stream, which shuffles them by itself. Under any order, a position is its own index.
class StreamRecipe final : public Recipe {
 public:
  explicit StreamRecipe(uint64_t size) : size_(size) {}

  uint64_t size() const override { return size_; }
  std::shared_ptr<const Order> order(Shuffle, uint64_t) const override;

 private:
  uint64_t size_;
};

}  // namespace pyloader
