#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>

namespace pyloader {

// How many batches one loop may make ahead. Each counts as much as the largest so far. Thread-safe.
class PrefetchLimit {
 public:
  PrefetchLimit(size_t depth, size_t bytes) : depth_(std::max<size_t>(depth, 1)), bytes_(bytes) {}

  void count(size_t batch_bytes) {
    size_t known = largest_.load(std::memory_order_relaxed);
    while (batch_bytes > known && !largest_.compare_exchange_weak(known, batch_bytes, std::memory_order_relaxed)) {
    }
  }

  size_t depth() const { return depth_; }
  // At least two, so that one batch can be made while the one before it is being copied.
  size_t room_for(size_t bytes_each) const { return std::max<size_t>(2, bytes_ / bytes_each); }
  size_t ahead() const { return std::min(depth_, room_for(largest_.load(std::memory_order_relaxed))); }
  // How many may exist at once: the user also holds the batch in use, and often the one before it.
  size_t alive() const { return ahead() + 2; }

 private:
  const size_t depth_, bytes_;
  std::atomic<size_t> largest_{1};  // It publishes nothing else, so relaxed.
};

}  // namespace pyloader
