#pragma once

#include <c10/core/Allocator.h>

#include <deque>
#include <memory>
#include <mutex>

#include "transfer/streams.h"

namespace pyloader {

// A bounded set of pinned slabs, borrowed from torch's host allocator until the pool is destroyed.
//
// Every new slab has the size of the largest request so far, rounded up to a power of two as torch would round it.
// So torch's cache is left with at most `slabs` blocks of each smaller size, however the requests vary.
class PinnedPool {
 public:
  // A slab on loan to one thread, which fills it and starts copies from it on the pool's stream.
  class Lease {
   public:
    Lease(PinnedPool& pool, size_t bytes);
    Lease(const Lease&) = delete;
    ~Lease();

    uint8_t* data() const { return static_cast<uint8_t*>(memory_.get()); }
    size_t capacity() const { return capacity_; }

    // Ends the loan. Returns the point after the slab's last copy.
    std::shared_ptr<const Mark> finish();

   private:
    PinnedPool& pool_;
    c10::DataPtr memory_;
    size_t capacity_ = 0;
  };

  // `slabs` must exceed the number of threads that hold a lease at once.
  PinnedPool(c10::Stream stream, size_t slabs) : stream_(stream), limit_(slabs) {}
  // Waits for the copies in flight.
  ~PinnedPool();

 private:
  struct Slab {
    c10::DataPtr memory;
    size_t capacity = 0;
    std::shared_ptr<const Mark> copied;
  };

  const c10::Stream stream_;
  const size_t limit_;
  std::mutex mutex_;       // Guards everything below.
  std::deque<Slab> idle_;  // Oldest copy first.
  size_t slabs_ = 0, slab_bytes_ = 64 << 10;
};

}  // namespace pyloader
