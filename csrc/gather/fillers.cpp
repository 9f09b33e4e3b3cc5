#include "gather/fillers.h"

#include <algorithm>

#include "common/error.h"

namespace pyloader {

Fillers::Fillers(BatchIndices dealt, uint64_t size, uint64_t most)
    : batch_rows(std::move(dealt)), mask(batch_rows.real, 1), size_(size), most_(most) {
  mask.resize(batch_rows.indices.size());
}

void Fillers::replace(size_t row, const std::string& reason) {
  const uint64_t replaced = bad_.emplace_back(batch_rows.indices.at(row));
  if (bad_.size() > most_ || bad_.size() == size_) {
    throw DataError("more samples are bad than max_errors allows, or all are. The last is " + reason);
  }
  const auto is_bad = [&](uint64_t index) { return std::ranges::find(bad_, index) != bad_.end(); };
  const size_t count = batch_rows.indices.size();
  size_t donor = (row + 1) % count;
  while (donor != row && is_bad(batch_rows.indices[donor])) donor = (donor + 1) % count;
  uint64_t filler = batch_rows.indices[donor];
  while (is_bad(filler)) filler = (filler + 1) % size_;
  bool was_real = false;
  for (size_t i = 0; i < count; ++i) {
    if (batch_rows.indices[i] != replaced) continue;
    batch_rows.indices[i] = filler, batch_rows.variants[i] = batch_rows.variants[donor];
    if (!batch_rows.keys.empty()) batch_rows.keys[i] = batch_rows.keys[donor];
    was_real |= std::exchange(mask[i], 0);
  }
  if (was_real) skipped.emplace_back(replaced, reason);
}

}  // namespace pyloader
