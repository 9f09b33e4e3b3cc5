// Copies of long rows that come from main memory. Without AVX2, they are memcpy.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "common/prefetch.h"

namespace pyloader {

// From this size on, a target would push everything else out of the caches, and is better written past them.
inline constexpr size_t kBypassCacheBytes = size_t{4} << 20;

// A processor fetches only a few lines of one run of memory at a time, and starts afresh on each page. Going through
// several rows side by side keeps more in flight.
inline constexpr size_t kRowsAtOnce = 4;

struct LongRow {
  const uint8_t* source;
  uintptr_t next;  // The address of the row that will be copied after this one, to prefetch.
};

#if defined(__x86_64__)

// glibc's memcpy drops to a quarter of its speed on AMD processors at some distances between source and target, and it
// cannot fetch the next row while it finishes this one.
template <size_t kRows, bool kBypassCache>
__attribute__((target("avx2"))) void copy_rows_avx2(uint8_t* target, const LongRow* rows, size_t size) {
  const size_t lines = size / kLineBytes - 1, ahead = std::min(lines, kAheadBytes / kLineBytes);
  const uint8_t* from[kRows];
  uint8_t* to[kRows];
  uintptr_t fetched[kRows];
  for (size_t row = 0; row < kRows; ++row) {
    const size_t head = -reinterpret_cast<uintptr_t>(target + row * size) % kLineBytes;
    std::memcpy(target + row * size, rows[row].source, head);
    from[row] = rows[row].source + head, to[row] = target + row * size + head;
    fetched[row] = reinterpret_cast<uintptr_t>(from[row]) + ahead * kLineBytes;
  }
  for (size_t line = 0, done = 0; line < lines; ++line, done += kLineBytes) {
    if (line + ahead == lines) {
      for (size_t row = 0; row < kRows; ++row) {
        for (size_t last = 0; last < 3; ++last) prefetch_line(fetched[row] + done + last * kLineBytes);
        fetched[row] = rows[row].next - done;
      }
    }
    for (size_t row = 0; row < kRows; ++row) {
      prefetch_line(fetched[row] + done);
      for (size_t half : {done, done + kLineBytes / 2}) {
        const __m256i lane = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from[row] + half));
        auto* place = reinterpret_cast<__m256i*>(to[row] + half);
        kBypassCache ? _mm256_stream_si256(place, lane) : _mm256_store_si256(place, lane);
      }
    }
  }
  for (size_t row = 0, done = lines * kLineBytes; row < kRows; ++row) {
    std::memcpy(to[row] + done, from[row] + done, target + (row + 1) * size - (to[row] + done));
  }
  if (kBypassCache) _mm_sfence();  // Such stores are not ordered before the unlock that publishes the batch.
}

#endif

// Lays rows end to end. `size` is at least kLongRowBytes.
template <size_t kRows>
void copy_rows(uint8_t* target, const LongRow* rows, size_t size, [[maybe_unused]] bool bypass_cache) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) {
    return (bypass_cache ? copy_rows_avx2<kRows, true> : copy_rows_avx2<kRows, false>)(target, rows, size);
  }
#endif
  for (size_t row = 0; row < kRows; ++row) std::memcpy(target + row * size, rows[row].source, size);
}

}  // namespace pyloader
