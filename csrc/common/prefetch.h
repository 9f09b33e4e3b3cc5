#pragma once

#include <cstddef>
#include <cstdint>

namespace pyloader {

inline constexpr size_t kLineBytes = 64;

// A short row is prefetched as soon as its address is known. A long one is prefetched while the one before it is
// copied, this far ahead, which hides the wait for its page's address too.
inline constexpr size_t kLongRowBytes = 1024, kAheadBytes = 4096;

// Prefetches into the L2 cache, which can wait for several times as many lines as L1: on AMD processors, a burst of
// prefetches into L1 gains nothing. Any address is harmless. GCC drops calls of a function that only prefetches,
// unless it is inlined first.
[[gnu::always_inline]] inline void prefetch_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

}  // namespace pyloader
