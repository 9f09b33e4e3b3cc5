// Copies of long rows that come from main memory. Without AVX2, they are memcpy.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace pyloader {

// From this size on, a target would push everything else out of the caches, and is better written past them.
inline constexpr size_t kBypassCacheBytes = size_t{4} << 20;

inline constexpr size_t kRowsAtOnce = 8;

#if defined(__x86_64__)

// glibc's memcpy is as fast at best, but on AMD processors it drops to a quarter at some distances between source and
// target, and it cannot fetch the next row while it finishes this one.
template <bool kBypassCache>
__attribute__((target("avx2"))) void copy_row_avx2(uint8_t* target, const uint8_t* source, size_t size,
                                                   uintptr_t next) {
  constexpr size_t kStep = 128, kAhead = 1024;
  size_t done = -reinterpret_cast<uintptr_t>(target) % 64;
  std::memcpy(target, source, done);
  for (; done + kStep <= size; done += kStep) {
    const uintptr_t ahead = (done + kAhead < size ? reinterpret_cast<uintptr_t>(source) : next - size) + done + kAhead;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead));
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + 64));
    __m256i lanes[4];
    for (int i = 0; i < 4; ++i) lanes[i] = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source + done) + i);
    for (int i = 0; i < 4; ++i) {
      auto* lane = reinterpret_cast<__m256i*>(target + done) + i;
      kBypassCache ? _mm256_stream_si256(lane, lanes[i]) : _mm256_store_si256(lane, lanes[i]);
    }
  }
  std::memcpy(target + done, source + done, size - done);
  if (kBypassCache) _mm_sfence();  // Such stores are not ordered before the unlock that publishes the batch.
}

// A processor fetches only a few lines of one run of memory at a time, and starts afresh on each page. Going through
// several rows side by side keeps more in flight.
__attribute__((target("avx2"))) inline void copy_rows_avx2(uint8_t* target, const uint8_t* const* sources,
                                                           size_t size) {
  constexpr size_t kLine = 64, kAhead = 256;
  for (size_t next = 0; next < size; next += kLine) {
    const size_t done = std::min(next, size - kLine);
    for (size_t row = 0; row < kRowsAtOnce; ++row) {
      const auto* from = reinterpret_cast<const __m256i*>(sources[row] + done);
      auto* to = reinterpret_cast<__m256i*>(target + row * size + done);
      if (done + kAhead < size) __builtin_prefetch(sources[row] + done + kAhead);
      const __m256i low = _mm256_loadu_si256(from), high = _mm256_loadu_si256(from + 1);
      _mm256_storeu_si256(to, low);
      _mm256_storeu_si256(to + 1, high);
    }
  }
}

#endif

inline constexpr size_t kLongRowBytes = 1024;

// `size` is at least kLongRowBytes. `next` is the address that will be read after this row; it need not be valid.
inline void copy_row(uint8_t* target, const uint8_t* source, size_t size, [[maybe_unused]] uintptr_t next,
                     [[maybe_unused]] bool bypass_cache) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) {
    return (bypass_cache ? copy_row_avx2<true> : copy_row_avx2<false>)(target, source, size, next);
  }
#endif
  std::memcpy(target, source, size);
}

// Lays kRowsAtOnce rows end to end. `size` is at least kLongRowBytes.
inline void copy_rows(uint8_t* target, const uint8_t* const* sources, size_t size) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return copy_rows_avx2(target, sources, size);
#endif
  for (size_t row = 0; row < kRowsAtOnce; ++row) std::memcpy(target + row * size, sources[row], size);
}

}  // namespace pyloader
