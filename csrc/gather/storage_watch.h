#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "chunk/file.h"

namespace pyloader {

// Tells whether a thread's batches come from storage, and not from the page cache.
//
// A thread that just touches such rows waits for each in turn, and the kernel reads far around each. Announcing the
// batch first has all its rows on their way at once, and nothing else. For cached rows those system calls would cost
// several times the copy.
class StorageWatch {
 public:
  bool busy() const { return batches_left_ > 0; }

  void after_batch(int64_t nanoseconds) {
    if (!busy() && nanoseconds < kTooQuickNs) return;
    const uint64_t reads = storage_reads();
    batches_left_ = reads != std::exchange(reads_, reads) ? kPatience : std::max(batches_left_ - 1, 0);
  }

 private:
  static constexpr int64_t kTooQuickNs = 200'000;  // For storage to have mattered, and to afford a system call.
  static constexpr int kPatience = 4;              // Of data that is partly cached, a batch may well find all its rows.

  uint64_t reads_ = 0;
  int batches_left_ = 0;
};

}  // namespace pyloader
