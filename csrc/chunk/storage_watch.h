#pragma once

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
  bool busy() const { return busy_; }

  void after_batch(int64_t nanoseconds) {
    if (!busy_ && nanoseconds < kTooQuickNs) return;
    const uint64_t reads = storage_reads();
    busy_ = reads != std::exchange(reads_, reads);
  }

 private:
  static constexpr int64_t kTooQuickNs = 200'000;  // For storage to have mattered, and to afford a system call.

  uint64_t reads_ = 0;
  bool busy_ = false;
};

}  // namespace pyloader
