#include "chunk/cast.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <sstream>
#include <type_traits>

#include "common/buffer.h"
#include "common/error.h"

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

template <class T>
using Limits = std::numeric_limits<T>;

template <class T>
constexpr bool kIsInteger = std::is_integral_v<T> && !std::is_same_v<T, bool>;

// The largest finite value.
template <class T>
constexpr double kLargest = Limits<T>::max();
template <>
constexpr double kLargest<Half> = 65504;
template <>
constexpr double kLargest<Brain> = 0x1.fep127;

template <class T>
auto as_number(T value) {
  if constexpr (std::is_class_v<T>) {
    return value.get();
  } else {
    return value;
  }
}

template <class T>
bool is_infinite(T value) {
  if constexpr (std::is_class_v<T>) {
    return (value.bits & 0x7fff) == (std::is_same_v<T, Half> ? 0x7c00 : 0x7f80);
  } else if constexpr (std::is_floating_point_v<T>) {
    return std::abs(value) == Limits<T>::infinity();
  } else {
    return false;
  }
}

// Gives something other than 0 if To cannot hold the value. It has no branch, so that a loop over it is vectorised, and
// it gives a constant if To holds every From.
template <class From, class To>
auto convert(From value, To& result) {
  if constexpr (kIsInteger<From> && kIsInteger<To>) {
    using Bits = std::make_unsigned_t<From>;
    constexpr Bits kLowest = std::max<int64_t>(Limits<From>::min(), Limits<To>::min());
    constexpr Bits kHighest = std::min<uint64_t>(Limits<From>::max(), Limits<To>::max());
    result = static_cast<To>(value);
    return static_cast<Bits>((static_cast<Bits>(value) - kLowest) & ~(kHighest - kLowest));
  } else if constexpr (!std::is_integral_v<From> && kIsInteger<To>) {
    const auto number = as_number(value);
    using Real = decltype(number);
    constexpr Real kLowest = Limits<To>::min(), kEnd = 2.0 * (Limits<To>::max() / 2 + 1);
    const bool fits = (number - kLowest > -1) & (number < kEnd);
    result = static_cast<To>(fits ? number : 0);  // Out of range, C++ leaves the result undefined.
    return int{!fits};
  } else {
    if constexpr (std::is_class_v<To>) {
      result = To::from(static_cast<float>(as_number(value)));
    } else {
      result = static_cast<To>(as_number(value));
    }
    return int{kLargest<From> > kLargest<To>} & is_infinite(result) & !is_infinite(value);
  }
}

template <class T>
std::string name_of() {
  const char* kind = std::is_same_v<T, Brain> ? "bfloat"
                     : !kIsInteger<T>         ? "float"
                     : std::is_signed_v<T>    ? "int"
                                              : "uint";
  return kind + std::to_string(8 * sizeof(T));
}

template <class Number>
[[noreturn]] void refuse(Number value, const std::string& dtype) {
  std::ostringstream text;
  text << "it has the value " << value << ", which " << dtype << " cannot hold. Cast it to a dtype that can";
  throw StepError(text.str());
}

template <class From, class To>
void cast_all(const uint8_t* source, uint8_t* target, size_t count) {
  const auto load = [source](size_t i) { return load_unaligned<From>(source + i * sizeof(From)); };
  To result;
  decltype(convert(load(0), result)) misfits = 0;
  for (size_t i = 0; i < count; ++i) {
    misfits |= convert(load(i), result);
    std::memcpy(target + i * sizeof(To), &result, sizeof(To));
  }
  for (size_t i = 0; misfits && i < count; ++i) {
    if (convert(load(i), result)) refuse(+as_number(load(i)), name_of<To>());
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
