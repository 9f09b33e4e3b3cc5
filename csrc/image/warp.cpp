// Affine maps. Coordinates are worked out in torch's own steps and precision, so that ties fall as they do there.

#include <cmath>

#include "image/edits.h"
#include "image/vectors.h"

namespace pyloader {
namespace {

constexpr int kRun = 256;  // Pixels whose places are found together.

// One coordinate in the source, along a row of the target.
struct Track {
  float per_x, of_row, shift, half_size, limit;

  Track(const Warp& warp, int axis, int size, float y) : half_size(0.5f * size), limit(size + 1.0f) {
    const auto term = [&](int k) { return static_cast<float>(warp.to_source[3 * axis + k]) / half_size; };
    per_x = term(0), of_row = y * term(1), shift = term(2);
  }
  PYLOADER_KERNEL float at(float x) const {
    return least(most((x * per_x + of_row + shift + 1) * half_size - 0.5f, -2.0f), limit);
  }
};

// Halves go to the even number.
PYLOADER_KERNEL int nearest(float value) { return static_cast<int>(value + 0x1.8p23f - 0x1.8p23f); }

template <int kChannels>
PYLOADER_KERNEL void pick(const Planes source, const Track across, const Track down, float first, int count,
                          const Colour fill, uint8_t* __restrict target, size_t plane_bytes) {
  int places[kRun], found = 0;
  for (int i = 0; i < count; ++i) {
    const unsigned x = nearest(across.at(first + i)), y = nearest(down.at(first + i));
    const bool is_inside = (x < static_cast<unsigned>(source.width)) & (y < static_cast<unsigned>(source.height));
    places[i] = is_inside ? y * source.width + x : -1u;
    found += is_inside;
  }
  int begin = found ? 0 : count, leaps = 0;  // Both coordinates are monotonic, so those inside lie together.
  while (begin < count && places[begin] < 0) ++begin;
  const int end = begin + found;
  for (int i = begin + 1; i < end; ++i) leaps |= places[i] - places[i - 1] - 1;
  const uint8_t* planes[kChannels];
  for (int c = 0; c < kChannels; ++c) {
    planes[c] = source.plane(c);
    if (found < count) std::memset(target + c * plane_bytes, fill[c], count);
    if (found && !leaps) std::memcpy(target + c * plane_bytes + begin, planes[c] + places[begin], found);
  }
  if (!leaps) return;
#pragma GCC unroll 4
  for (int i = begin; i < end; ++i) {
    const int place = places[i];
    for (int c = 0; c < kChannels; ++c) target[c * plane_bytes + i] = planes[c][place];
  }
}

// The weights of two neighbours that both lie inside. They fade to nothing past the edge.
struct Pair {
  int first;
  float near, far;

  PYLOADER_KERNEL Pair(float at, int size) : first(most(0, least(static_cast<int>(at), size - 2))) {
    near = most(0.0f, 1 - std::abs(at - first));
    far = most(0.0f, (size > 1) - std::abs(at - first - 1));
  }
};

template <int kChannels>
PYLOADER_KERNEL void blend(const Planes source, const Track across, const Track down, float first, int count,
                           const std::optional<Colour> fill, uint8_t* __restrict target, size_t plane_bytes) {
  int places[kRun];
  uint16_t weights[4][kRun], missing[kRun], upper[kChannels][kRun], lower[kChannels][kRun];
  const float fades = fill.has_value();  // With a fill, torchvision weighs the sample by its coverage once more.
  for (int i = 0; i < count; ++i) {
    const Pair x(across.at(first + i), source.width), y(down.at(first + i), source.height);
    const float covered = least((x.near + x.far) * (y.near + y.far), 1.0f);
    const float unit = 65535 * (1 - fades + fades * covered);
    places[i] = y.first * source.width + x.first;
    weights[0][i] = static_cast<int>(x.near * y.near * unit), weights[1][i] = static_cast<int>(x.far * y.near * unit);
    weights[2][i] = static_cast<int>(x.near * y.far * unit), weights[3][i] = static_cast<int>(x.far * y.far * unit);
    missing[i] = static_cast<int>(65535 - unit);
  }
  const size_t next_row = source.height > 1 ? source.width : 0, next_plane = source.pixels();
  for (int i = 0; i < count; ++i) {
    const uint8_t* pixel = source.data + places[i];
    for (int c = 0; c < kChannels; ++c, pixel += next_plane) {
      upper[c][i] = load_unaligned<uint16_t>(pixel), lower[c][i] = load_unaligned<uint16_t>(pixel + next_row);
    }
  }
  const auto times = [](uint16_t value, uint16_t weight) -> uint16_t { return uint32_t{value} * weight >> 16; };
  for (int c = 0; c < kChannels; ++c) {
    const uint16_t outside = fill ? (*fill)[c] << 8 : 0;
    for (int i = 0; i < count; ++i) {
      const uint16_t sum = times(upper[c][i] << 8, weights[0][i]) + times(upper[c][i] & 0xff00, weights[1][i]) +
                           times(lower[c][i] << 8, weights[2][i]) + times(lower[c][i] & 0xff00, weights[3][i]) +
                           times(outside, missing[i]) + 131;
      target[c * plane_bytes + i] = sum >> 8;
    }
  }
}

template <int kChannels>
void warp_channels(const Planes& source, const Warp& warp, const Planes& target) {
  for (int y = 0; y < target.height; ++y) {
    const float centred = y - 0.5 * (target.height - 1);
    const Track across(warp, 0, source.width, centred), down(warp, 1, source.height, centred);
    for (int x = 0, count; x < target.width; x += count) {
      const float first = x - 0.5 * (target.width - 1);
      uint8_t* const to = target.row(0, y) + x;
      count = std::min(kRun, target.width - x);
      if (warp.bilinear) {
        vectorised<blend<kChannels>>(source, across, down, first, count, warp.fill, to, target.pixels());
      } else {
        const Colour fill = warp.fill.value_or(Colour{});
        vectorised<pick<kChannels>>(source, across, down, first, count, fill, to, target.pixels());
      }
    }
  }
}

}  // namespace

void warp(const Planes& source, const Warp& warp, const Planes& target) {
  if (std::max(source.width, source.height) > 1 << 21) throw StepError("it has a side too long to turn or shear");
  constexpr decltype(&warp_channels<1>) kByChannels[] = {warp_channels<1>, warp_channels<2>, warp_channels<3>,
                                                         warp_channels<4>};
  kByChannels[source.channels - 1](source, warp, target);
}

}  // namespace pyloader
