// Edits of colour. Arithmetic on vectors is faster than looking bytes up, so only equalizing uses a table.

#include <cmath>
#include <numeric>

#include "image/edits.h"
#include "image/vectors.h"

namespace pyloader {
namespace {

#define PYLOADER_RGB uint8_t* __restrict red, uint8_t* __restrict green, uint8_t* __restrict blue, size_t count

// torchvision's weights, which add up to 0.9999.
PYLOADER_KERNEL uint8_t grey_of(uint8_t red, uint8_t green, uint8_t blue) {
  return static_cast<uint16_t>(times(red << 8, 19589) + times(green << 8, 38470) + times(blue << 8, 7471)) >> 8;
}

template <class Mixing>
PYLOADER_KERNEL void mix_with(uint8_t* bytes, size_t count, uint8_t other, const Mixing mix) {
  for (size_t i = 0; i < count; ++i) bytes[i] = mix(bytes[i], other);
}

PYLOADER_KERNEL uint64_t sum_of_greys(PYLOADER_RGB) {
  uint64_t total = 0;
  for (size_t first = 0, block = 1 << 20; first < count; first += block) {
    uint32_t sum = 0;
    for (size_t i = first, end = least(count, first + block); i < end; ++i) sum += grey_of(red[i], green[i], blue[i]);
    total += sum;
  }
  return total;
}

template <class Mixing>
PYLOADER_KERNEL void saturate(PYLOADER_RGB, const Mixing mix) {
  for (size_t i = 0; i < count; ++i) {
    const uint8_t r = red[i], g = green[i], b = blue[i];
    // A large factor would magnify the short grey's rounding.
    const uint8_t grey =
        std::is_same_v<Mixing, Mix<true>> ? grey_of(r, g, b) : static_cast<int>(r * 0.2989f + g * 0.587f + b * 0.114f);
    red[i] = mix(r, grey), green[i] = mix(g, grey), blue[i] = mix(b, grey);
  }
}

PYLOADER_KERNEL void greys(PYLOADER_RGB, uint8_t* __restrict target) {
  for (size_t i = 0; i < count; ++i) target[i] = grey_of(red[i], green[i], blue[i]);
}

PYLOADER_KERNEL void to_grey(PYLOADER_RGB) {
  for (size_t i = 0; i < count; ++i) red[i] = green[i] = blue[i] = grey_of(red[i], green[i], blue[i]);
}

// A turn of the hue keeps the largest and the smallest channel. With the range between them as the unit, the hue goes
// from 0 to 6, and each channel is a trapezoid over it, so nothing need be divided. `turn` is in 1024ths of that unit.
PYLOADER_KERNEL void turn_hue(PYLOADER_RGB, uint16_t turn) {
  for (size_t i = 0; i < count; ++i) {
    const int16_t r = red[i], g = green[i], b = blue[i], top = most(r, most(g, b));
    const int16_t unit = top - least(r, least(g, b)), circle = 6 * unit;
    const int16_t of_red = g - b, of_green = 2 * unit + b - r, of_blue = 4 * unit + r - g;
    const auto halves = times(unit << 7, turn);
    const auto wrapped = [circle](uint16_t hue) { return least<uint16_t>(hue, hue - circle); };
    const int16_t before = top == r ? of_red : top == g ? of_green : of_blue;
    const uint16_t hue = wrapped(least<uint16_t>(before, before + circle) + (static_cast<uint16_t>(halves + 1) >> 1));
    const auto channel = [&](int16_t phase) -> uint8_t {
      const int16_t at = wrapped(hue + phase * unit);
      return top - most<int16_t>(0, least(least<int16_t>(at, 4 * unit - at), unit));
    };
    red[i] = channel(5), green[i] = channel(3), blue[i] = channel(1);
  }
}

PYLOADER_KERNEL void keep_bits(uint8_t* bytes, size_t count, uint8_t mask) {
  for (size_t i = 0; i < count; ++i) bytes[i] &= mask;
}

PYLOADER_KERNEL void invert_from(uint8_t* bytes, size_t count, uint8_t threshold) {
  for (size_t i = 0; i < count; ++i) bytes[i] = bytes[i] >= threshold ? ~bytes[i] : bytes[i];
}

PYLOADER_KERNEL std::pair<uint8_t, uint8_t> extremes(const uint8_t* bytes, size_t count) {
  uint8_t low = 255, high = 0;
  for (size_t i = 0; i < count; ++i) low = least(low, bytes[i]), high = most(high, bytes[i]);
  return {low, high};
}

PYLOADER_KERNEL void magnify(uint8_t* bytes, size_t count, uint8_t low, uint16_t whole, uint16_t fraction) {
  for (size_t i = 0; i < count; ++i) {
    const uint16_t above = bytes[i] - low;
    bytes[i] = above * whole + times(above, fraction);
  }
}

void stretch(uint8_t* bytes, size_t count) {
  const auto [low, high] = vectorised<extremes>(bytes, count);
  if (low == high) return;
  const int factor = ((255 << 16) + high - low - 1) / (high - low);
  vectorised<magnify>(bytes, count, low, static_cast<uint16_t>(factor >> 16), static_cast<uint16_t>(factor));
}

void equalize(uint8_t* bytes, size_t count) {
  uint32_t counts[4][256] = {};  // Neighbours are often equal, and would wait for each other in one table.
  const size_t whole = count / 8 * 8;
  for (size_t i = 0; i < whole; i += 8) {
    const auto word = load_unaligned<uint64_t>(bytes + i);
    for (int k = 0; k < 8; ++k) ++counts[k % 4][word >> 8 * k & 255];
  }
  for (size_t i = whole; i < count; ++i) ++counts[0][bytes[i]];
  uint32_t last = 0;
  for (int value = 0; value < 256; ++value) {
    if ((counts[0][value] += counts[1][value] + counts[2][value] + counts[3][value])) last = counts[0][value];
  }
  const uint32_t step = (count - last) / 255;
  if (step == 0) return;
  uint8_t table[256];
  for (uint32_t value = 0, below = step / 2; value < 256; below += counts[0][value++]) {
    table[value] = std::min(below / step, 255u);
  }
  for (size_t i = 0; i < whole; i += 8) {
    const auto word = load_unaligned<uint64_t>(bytes + i);
    uint64_t result = 0;
    for (int k = 0; k < 8; ++k) result |= uint64_t{table[word >> 8 * k & 255]} << 8 * k;
    std::memcpy(bytes + i, &result, 8);
  }
  for (size_t i = whole; i < count; ++i) bytes[i] = table[bytes[i]];
}

template <auto kKernel, class... Arguments>
auto on_colours(const Planes& planes, Arguments... arguments) {
  return vectorised<kKernel>(planes.plane(0), planes.plane(1), planes.plane(2), planes.pixels(), arguments...);
}

}  // namespace

void adjust(const Tone& tone, const Planes& planes) {
  const bool coloured = planes.channels == 3;
  const auto factor = static_cast<float>(tone.amount);
  uint8_t* const data = planes.data;
  switch (tone.kind) {
    case Tone::Kind::kBrightness:
      return with_mix(factor, [&]<class M>(M mix) { vectorised<mix_with<M>>(data, planes.bytes(), uint8_t{0}, mix); });
    case Tone::Kind::kContrast: {
      const double sum =
          coloured ? on_colours<sum_of_greys>(planes) : std::accumulate(data, data + planes.pixels(), uint64_t{0});
      const double mean = sum / planes.pixels();
      const auto whole = static_cast<uint8_t>(std::lround(mean));
      return with_mix(
          factor, [&]<class M>(M mix) { vectorised<mix_with<M>>(data, planes.bytes(), whole, mix); }, mean - whole);
    }
    case Tone::Kind::kSaturation:
      return coloured ? with_mix(factor, [&]<class M>(M mix) { on_colours<saturate<M>>(planes, mix); }) : void();
    case Tone::Kind::kHue: {
      const auto turn = static_cast<uint16_t>(std::lround((tone.amount + 1) * 6144) % 6144);
      return coloured ? on_colours<turn_hue>(planes, turn) : void();
    }
    case Tone::Kind::kGrey:
      return coloured ? on_colours<to_grey>(planes) : void();
    case Tone::Kind::kPosterize:
      return vectorised<keep_bits>(data, planes.bytes(), static_cast<uint8_t>(0xff00 >> static_cast<int>(factor)));
    case Tone::Kind::kSolarize:
      return vectorised<invert_from>(data, planes.bytes(), static_cast<uint8_t>(std::ceil(factor)));
    case Tone::Kind::kAutocontrast:
      for (int c = 0; c < planes.channels; ++c) stretch(planes.plane(c), planes.pixels());
      return;
    case Tone::Kind::kEqualize:
      for (int c = 0; c < planes.channels; ++c) equalize(planes.plane(c), planes.pixels());
  }
}

void to_one_channel(const Planes& source, const Planes& target) {
  source.channels == 3 ? on_colours<greys>(source, target.data)
                       : void(std::memcpy(target.data, source.data, source.pixels()));
}

}  // namespace pyloader
