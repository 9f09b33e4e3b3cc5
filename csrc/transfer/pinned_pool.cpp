#include "transfer/pinned_pool.h"

#include <ATen/core/CachingHostAllocator.h>

#include <bit>

namespace pyloader {

PinnedPool::Lease::Lease(PinnedPool& pool, size_t bytes) : pool_(pool) {
  Slab slab;
  {
    std::lock_guard lock(pool.mutex_);
    capacity_ = pool.slab_bytes_ = std::max(pool.slab_bytes_, std::bit_ceil(bytes));
    if (!pool.idle_.empty() && (pool.slabs_ >= pool.limit_ || pool.idle_.front().copied->reached())) {
      slab = std::move(pool.idle_.front());
      pool.idle_.pop_front();
    } else {
      ++pool.slabs_;
    }
  }
  if (slab.copied) slab.copied->wait_on_host();  // Pinned memory is refilled only after its copy has finished.
  if (slab.capacity < capacity_) {
    slab.memory.clear();
    slab.memory = at::getHostAllocator(pool.stream_.device_type())->allocate(capacity_);
  }
  memory_ = std::move(slab.memory);
}

PinnedPool::Lease::~Lease() {
  try {
    if (memory_) finish();
  } catch (const c10::Error&) {
    // Only a failed device gets here, and it runs no more copies.
  }
}

std::shared_ptr<const Mark> PinnedPool::Lease::finish() {
  auto copied = std::make_shared<const Mark>(pool_.stream_);
  std::lock_guard lock(pool_.mutex_);
  pool_.idle_.push_back({std::exchange(memory_, {}), capacity_, copied});  // A moved-from DataPtr keeps its address.
  return copied;
}

PinnedPool::~PinnedPool() {
  try {
    for (const Slab& slab : idle_) slab.copied->wait_on_host();
  } catch (const c10::Error&) {
    // As above.
  }
}

}  // namespace pyloader
