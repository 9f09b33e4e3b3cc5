#pragma once

#include <memory>
#include <vector>

#include "order/recipe.h"

namespace pyloader {

// Draws a fixed quota from each source in every epoch, spread evenly. A source goes on from one epoch to the next where
// it left off, in passes that each have an order of their own. Indices count through the sources, one after another.
class MixRecipe final : public Recipe, public std::enable_shared_from_this<MixRecipe> {
 public:
  MixRecipe(std::vector<std::shared_ptr<const Recipe>> sources, const std::vector<uint64_t>& quotas);

  uint64_t size() const override { return quotas_.total(); }
  uint64_t index_range() const override { return indices_.total(); }
  std::shared_ptr<const Order> order(Shuffle shuffle, uint64_t epoch) const override;

 private:
  class Mixed;

  std::vector<std::shared_ptr<const Recipe>> sources_;
  Boundaries quotas_, indices_;
};

}  // namespace pyloader
