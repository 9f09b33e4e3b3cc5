#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "order/order.h"

namespace pyloader {

// A batch of rows of one bucket.
struct BucketBatch {
  std::vector<uint32_t> positions;
  uint32_t time = 0;  // The position at which it was complete.
};

// Cuts an epoch into batches of `batch_size` rows, but for one shorter batch in each bucket, and sorts them by time.
// Positions that are equal modulo `lanes` fill batches among themselves; what they leave over is pooled.
// A row that the order repeats comes in a batch no more often than its share of the bucket's batches demands.
// `buckets` is by sample index. `between` is called now and then, and may throw.
std::vector<BucketBatch> cut_buckets(const Order& order, std::span<const uint32_t> buckets, uint64_t batch_size,
                                     uint64_t lanes, const std::function<void()>& between);

}  // namespace pyloader
