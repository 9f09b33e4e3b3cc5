#include "transfer/pinned_pool.h"

#include <ATen/core/CachingHostAllocator.h>

#include <vector>

namespace pyloader {

PinnedPool::Lease::Lease(PinnedPool& pool, size_t bytes) : pool_(pool) {
  const c10::Stream stream = pool.per_device_.side_stream;
  OnStream on(stream);
  Slab slab{{}, 0, pool.earlier_};
  std::vector<Slab> surplus;
  {
    std::lock_guard lock(pool.mutex_);
    capacity_ = pool.slab_bytes_ = std::max(pool.slab_bytes_, slab_for(bytes));
    const size_t limit = std::min(pool.max_slabs_, pool.limit_.room_for(capacity_));
    for (; pool.slabs_ > limit && pool.idle_.size() > 1; --pool.slabs_) {
      surplus.push_back(std::move(pool.idle_.back()));
      pool.idle_.pop_back();
    }
    if (!pool.idle_.empty() && (pool.slabs_ >= limit || pool.idle_.front().copied->reached())) {
      slab = std::move(pool.idle_.front());
      pool.idle_.pop_front();
    } else {
      ++pool.slabs_;
    }
  }
  if (slab.copied) slab.copied->wait_on_host();  // Pinned memory is refilled only after its copy has finished.
  if (slab.capacity < capacity_) {
    at::HostAllocator* const allocator = at::getHostAllocator(stream.device_type());
    slab.memory.clear();
    slab.memory = allocator->allocate(capacity_);
    allocator->record_event(slab.memory.get(), slab.memory.get_context(), stream);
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

std::shared_ptr<const StreamEvent> PinnedPool::Lease::finish() {
  auto copied = std::make_shared<const StreamEvent>(pool_.per_device_.side_stream);
  std::lock_guard lock(pool_.mutex_);
  pool_.idle_.push_back({std::exchange(memory_, {}), capacity_, copied});  // A moved-from DataPtr keeps its address.
  return copied;
}

PinnedPool::~PinnedPool() {
  if (idle_.empty()) return;
  try {
    OnDevice on(per_device_.side_stream.device());
    idle_.back().copied->reached();  // Throws if the device has failed.
    idle_.clear();
    per_device_.slabs_returned.set(std::make_shared<const StreamEvent>(per_device_.side_stream));
  } catch (const c10::Error&) {
    for (Slab& slab : idle_) slab.memory.release_context();  // Freeing one would call the device, and abort.
  }
}

}  // namespace pyloader
