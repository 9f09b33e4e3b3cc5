#pragma once

#include <c10/core/Allocator.h>

#include <bit>
#include <deque>
#include <memory>
#include <mutex>

#include "transfer/prefetch_limit.h"
#include "transfer/streams.h"

namespace pyloader {

// A bounded set of slabs (blocks of pinned memory), taken from torch's host allocator until the pool is destroyed.
//
// Every new slab has the size of the largest request so far, rounded up to a power of two as torch would round it.
// So torch's cache is left with at most `slabs` blocks of each smaller size, however the requests vary.
class PinnedPool {
 public:
  // Gives a slab to one thread, which fills it and starts copies from it on the side stream.
  class Lease {
   public:
    Lease(PinnedPool& pool, size_t bytes);
    Lease(const Lease&) = delete;
    ~Lease();

    uint8_t* data() const { return static_cast<uint8_t*>(memory_.get()); }
    size_t capacity() const { return capacity_; }

    // Gives the slab back. Returns an event that follows its last copy.
    std::shared_ptr<const StreamEvent> finish();

   private:
    PinnedPool& pool_;
    c10::DataPtr memory_;
    size_t capacity_ = 0;
  };

  static size_t slab_for(size_t bytes) { return std::bit_ceil(std::max<size_t>(bytes, 64 << 10)); }

  // Holds at most `slabs`, and at most as many as `limit` has room for, unless more than that are leased at once.
  PinnedPool(PerDevice& per_device, size_t slabs, const PrefetchLimit& limit)
      : per_device_(per_device), earlier_(per_device.slabs_returned.get()), max_slabs_(slabs), limit_(limit) {}
  // Does not wait: torch hands a slab out again only after its copies.
  ~PinnedPool();

 private:
  struct Slab {
    c10::DataPtr memory;
    size_t capacity = 0;
    std::shared_ptr<const StreamEvent> copied;
  };

  PerDevice& per_device_;
  const std::shared_ptr<const StreamEvent> earlier_;  // Once reached, torch's cache has the last loop's slabs.
  const size_t max_slabs_;
  const PrefetchLimit& limit_;
  std::mutex mutex_;       // Guards everything below.
  std::deque<Slab> idle_;  // Oldest copy first.
  size_t slabs_ = 0, slab_bytes_ = 0;
};

}  // namespace pyloader
