#pragma once

#include <memory>
#include <vector>

#include "order/recipe.h"

namespace pyloader {

// Weighted sampling: draws `length` rows in each epoch. Each row's count is its expected count, rounded up or down.
class WeightedRecipe final : public Recipe, public std::enable_shared_from_this<WeightedRecipe> {
 public:
  // Of `weights` and `groups`, one has an entry for each index. Weights add up to between 1 and 2^63. Groups are
  // numbered from 0 with no gap, and share the length equally. The other arguments are as for a ChunksRecipe.
  WeightedRecipe(Blocks blocks, Numbers by_chunk, Numbers weights, Numbers groups, uint64_t length);

  uint64_t size() const override { return length_; }
  uint64_t index_range() const override { return blocks_.chunks.total(); }
  std::shared_ptr<const Order> order(Shuffle shuffle, uint64_t epoch) const override;

 private:
  class Drawn;

  // How often each row is drawn, with the rows listed chunk by chunk.
  std::vector<uint64_t> counts(uint64_t key) const;
  uint64_t index_at(uint64_t place) const { return by_chunk_.empty() ? place : by_chunk_[place]; }

  Blocks blocks_;
  Numbers by_chunk_, weights_, groups_;
  uint64_t length_;
  std::vector<uint64_t> totals_;  // The weight of each group.
};

}  // namespace pyloader
