// A kernel is a plain loop that is compiled twice: as it is, and with AVX2. Both give the same bytes.
#pragma once

#include <algorithm>
#include <cmath>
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

// The upper half of the product, which is one instruction.
PYLOADER_KERNEL uint16_t times(uint16_t value, uint16_t weight) { return uint32_t{value} * weight >> 16; }

// `value + (other - value) * share`, cut to a byte. In 16 bits if the share is at most 0.9, and then within one level
// of what floats give.
template <bool kShort>
class Mix {
 public:
  // `nudge` is added to `other`. It is half a level at most, so a short mix can leave it out.
  explicit Mix(double factor, double nudge) : keep_(factor), share_(1 - factor), offset_(nudge * share_) {
    if (kShort)
      weight_ = std::lround(std::abs(share_) * 65536), unit_ = share_ < 0 ? -128 : 128, bias_ = times(kZero, weight_);
  }

  PYLOADER_KERNEL uint8_t operator()(uint8_t value, uint8_t other) const {
    if (!kShort) return least(most(static_cast<int>(value * keep_ + other * share_ + offset_), 0), 255);
    const int16_t change = times((other - value) * unit_ + kZero, weight_) - bias_;
    return least<int16_t>(most<int16_t>(value + (change >> 7), 0), 255);
  }

 private:
  static constexpr uint16_t kZero = 255 * 128;  // Keeps differences positive.

  float keep_, share_, offset_;
  uint16_t weight_ = 0, unit_ = 0, bias_ = 0;
};

// Calls `use` with the Mix that keeps `factor` of a value.
template <class Use>
void with_mix(double factor, Use use, double nudge = 0) {
  std::abs(1 - factor) <= 0.9 ? use(Mix<true>(factor, nudge)) : use(Mix<false>(factor, nudge));
}

}  // namespace pyloader
