// A kernel is a plain loop that is compiled twice: as it is, and with AVX2. Both give the same bytes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "image/resample_kernels.h"

#define PYLOADER_KERNEL [[gnu::always_inline]] inline

namespace pyloader {

inline thread_local bool portable_kernels = false;  // For tests.

#ifdef __x86_64__
template <auto kKernel, class... Arguments>
[[gnu::target("avx2")]] auto with_avx2(Arguments... arguments) {
  return kKernel(arguments...);
}
#endif

// Arguments go by value: a store of a byte could change anything that is reached through a reference.
template <auto kKernel, class... Arguments>
auto vectorised(Arguments... arguments) {
#ifdef __x86_64__
  if (has_avx2() && !portable_kernels) return with_avx2<kKernel>(arguments...);
#endif
  return kKernel(arguments...);
}

template <class T>
PYLOADER_KERNEL T least(T one, T other) {
  return one < other ? one : other;
}
template <class T>
PYLOADER_KERNEL T most(T one, T other) {
  return one > other ? one : other;
}

// Drops the fraction, as torch does. The value must fit an int.
PYLOADER_KERNEL uint8_t cut_to_byte(float value) { return least(most(static_cast<int>(value), 0), 255); }

}  // namespace pyloader
