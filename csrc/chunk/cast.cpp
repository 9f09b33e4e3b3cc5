#include "chunk/cast.h"

#include <bit>
#include <cmath>
#include <type_traits>

#include "common/buffer.h"

namespace pyloader {
namespace {

struct Half {
  uint16_t bits;

  static Half from(float value) {
    const uint32_t all = std::bit_cast<uint32_t>(value), sign = all >> 16 & 0x8000, size = all & 0x7fffffff;
    uint32_t rest;
    if (size >= 0x47800000) {  // 2^16 and beyond.
      rest = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (size < 0x38800000) {  // Subnormal: adding 0.5 makes the processor round to multiples of 2^-24.
      rest = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0.5f) & 0x7ff;
    } else {
      rest = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    }
    return {static_cast<uint16_t>(sign | rest)};
  }

  float get() const {
    const uint32_t size = bits & 0x7fff;
    const float magnitude = size < 0x400
                                ? static_cast<float>(size) * 0x1p-24f
                                : std::bit_cast<float>((size << 13) + ((size >= 0x7c00 ? 255 - 31 : 127 - 15) << 23));
    return bits & 0x8000 ? -magnitude : magnitude;
  }
};

struct Brain {
  uint16_t bits;

  static Brain from(float value) {
    const uint32_t all = std::bit_cast<uint32_t>(value);
    return {static_cast<uint16_t>(std::isnan(value) ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16)};
  }
  float get() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_class_v<From>) {
    return convert<To>(value.get());
  } else if constexpr (std::is_class_v<To>) {
    return To::from(static_cast<float>(value));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
    // Out of range, C++ leaves the result undefined.
    if (std::is_same_v<To, uint64_t> && value >= 0x1p63 && value < 0x1p64)
      return static_cast<To>(static_cast<uint64_t>(value));
    return static_cast<To>(std::abs(value) < 0x1p63 ? static_cast<int64_t>(value) : INT64_MIN);
  } else {
    return static_cast<To>(value);
  }
}

template <class From, class To>
void cast_all(const uint8_t* source, uint8_t* target, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const To value = convert<To>(load_unaligned<From>(source + i * sizeof(From)));
    std::memcpy(target + i * sizeof(To), &value, sizeof(To));
  }
}

template <class Visit>
Cast with_type(DType dtype, Visit visit) {
  const int size = dtype.size;
  switch (dtype.kind) {
    case 'b':
      return visit(bool{});
    case 'i':
      return size == 1   ? visit(int8_t{})
             : size == 2 ? visit(int16_t{})
             : size == 4 ? visit(int32_t{})
                         : visit(int64_t{});
    case 'u':
      return size == 1   ? visit(uint8_t{})
             : size == 2 ? visit(uint16_t{})
             : size == 4 ? visit(uint32_t{})
                         : visit(uint64_t{});
    case 'f':
      return size == 2 ? visit(Half{}) : size == 4 ? visit(float{}) : visit(double{});
    default:
      return dtype.kind == 'x' && size == 2 ? visit(Brain{}) : nullptr;
  }
}

}  // namespace

Cast find_cast(DType from, DType to) {
  return with_type(
      from, [&]<class From>(From) { return with_type(to, []<class To>(To) -> Cast { return cast_all<From, To>; }); });
}

}  // namespace pyloader
