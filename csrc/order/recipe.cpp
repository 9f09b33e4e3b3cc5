#include "order/recipe.h"

#include "order/hash.h"
#include "order/windowed.h"

namespace pyloader {

std::shared_ptr<const Order> ChunksRecipe::order(Shuffle shuffle, uint64_t epoch) const {
  if (!shuffle.enabled) return std::make_shared<StoredOrder>(size());
  const uint64_t key = derive(shuffle.seed, epoch);
  if (shuffle.lanes == 0) return std::make_shared<FullShuffle>(size(), key);
  return std::make_shared<WindowedShuffle>(items_, pack_length_, shuffle.lanes, key);
}

}  // namespace pyloader
