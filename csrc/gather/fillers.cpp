#include "gather/fillers.h"

#include <algorithm>

#include "common/error.h"

namespace pyloader {

Fillers::Fillers(Hand dealt, uint64_t size, uint64_t most)
    : hand(std::move(dealt)), mask(hand.real, 1), size_(size), most_(most) {
  mask.resize(hand.indices.size());
}

void Fillers::replace(size_t row, const std::string& reason) {
  const uint64_t replaced = bad_.emplace_back(hand.indices.at(row));
  if (bad_.size() > most_ || bad_.size() == size_) {
    throw DataError("more samples are bad than max_errors allows, or all are. The last is " + reason);
  }
  const auto is_bad = [&](uint64_t index) { return std::ranges::find(bad_, index) != bad_.end(); };
  const size_t count = hand.indices.size();
  size_t donor = (row + 1) % count;
  while (donor != row && is_bad(hand.indices[donor])) donor = (donor + 1) % count;
  uint64_t filler = hand.indices[donor];
  while (is_bad(filler)) filler = (filler + 1) % size_;
  bool was_real = false;
  for (size_t i = 0; i < count; ++i) {
    if (hand.indices[i] != replaced) continue;
    hand.indices[i] = filler, hand.variants[i] = hand.variants[donor];
    if (!hand.keys.empty()) hand.keys[i] = hand.keys[donor];
    was_real |= std::exchange(mask[i], 0);
  }
  if (was_real) skipped.emplace_back(replaced, reason);
}

}  // namespace pyloader
