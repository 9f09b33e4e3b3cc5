#pragma once

#include <memory>
#include <vector>

#include "order/recipe.h"

namespace pyloader {

// Draws a fixed quota from each source in every epoch, spread evenly. A source goes on from one epoch to the next where
// it left off, in passes that each have an order of their own. Indices count through the sources, one after another.
class MixRecipe final : public Recipe, public std::enable_shared_from_this<MixRecipe> {
 public:
  // A position in one of a source's passes, which are its own epochs.
  struct Item {
    uint64_t pass = 0, position = 0;
    auto operator<=>(const Item&) const = default;
  };

  struct Part {
    std::shared_ptr<const Recipe> recipe;
    uint64_t quota;
    uint64_t label;   // The source's seed is derive(the mix's seed, label).
    Item first = {};  // Where epoch 0 begins. Passes count modulo 2^64.
  };

  explicit MixRecipe(std::vector<Part> parts);

  uint64_t size() const override { return quotas_.total(); }
  uint64_t index_range() const override { return indices_.total(); }
  std::shared_ptr<const Order> order(Shuffle shuffle, uint64_t epoch) const override;

  // For each source, one past the last slot of its quota that the positions below `end` draw.
  std::vector<uint64_t> reached(uint64_t lanes, uint64_t end) const;

 private:
  class Mixed;

  std::vector<Part> parts_;
  Boundaries quotas_, indices_;
};

}  // namespace pyloader
