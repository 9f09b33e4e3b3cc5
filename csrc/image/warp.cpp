// Affine maps. Coordinates are worked out in torch's own steps and precision, so that ties fall as they do there.

#include <bit>
#include <cmath>

#include "image/edits.h"
#include "image/vectors.h"

namespace pyloader {
namespace {

constexpr int kStrip = 256;  // The target is made in strips of so many columns.

// One coordinate in the source, for the pixels of a strip.
class Track {
 public:
  PYLOADER_KERNEL Track(const Warp& warp, int axis, int size, float first_x) : half_size_(0.5f * size) {
    const auto term = [&](int k) { return static_cast<float>(warp.to_source[3 * axis + k]) / half_size_; };
    for (int i = 0; i < kStrip; ++i) of_column_[i] = (first_x + i) * term(0);
    per_row_ = term(1), shift_ = term(2);
  }
  PYLOADER_KERNEL float at(int column, float y) const {
    return (of_column_[column] + y * per_row_ + shift_ + 1) * half_size_ - 0.5f;
  }

 private:
  float of_column_[kStrip], per_row_, shift_, half_size_;
};

// Halves go to the even number. A value that is negative or far away gives one larger than any side.
PYLOADER_KERNEL uint32_t nearest(float value) {
  return std::bit_cast<uint32_t>(value + 0x1.8p23f) - std::bit_cast<uint32_t>(0x1.8p23f);
}

// The source with a word for each pixel, so that one load gets all channels. The word after the last has the fill.
class Words {
 public:
  Words(const Planes& source, Colour fill) : source_(source), fill_(fill) {}
  ~Words() { drop_if_huge(memory_); }

  const uint32_t* get() {
    if (!words_) {
      words_ = planes_in(memory_, {source_.width, source_.height}, 4).data;
      join(source_, words_, 4);
      std::memcpy(words_ + 4 * source_.pixels(), fill_.data(), 4);
    }
    return reinterpret_cast<const uint32_t*>(words_);
  }

 private:
  static inline thread_local Buffer memory_;
  const Planes source_;
  const Colour fill_;
  uint8_t* words_ = nullptr;
};

struct Line {
  const Track &across, &down;
  float y;
  int count;
  uint8_t* target;
  size_t plane_bytes;
};

template <int kChannels>
PYLOADER_KERNEL void pick(const Planes source, Words& words, const Line line, const Colour fill) {
  const uint32_t width = source.width, height = source.height, outside = source.pixels();
  uint32_t places[kStrip];
  int found = 0, begin = 0;
  for (int i = 0; i < line.count; ++i) {
    const uint32_t x = nearest(line.across.at(i, line.y)), y = nearest(line.down.at(i, line.y));
    const bool is_inside = (x < width) & (y < height);
    places[i] = is_inside ? y * width + x : outside;
    found += is_inside;
  }
  // Both coordinates are monotonic, so the pixels inside lie together. Often they do in the source too.
  while (found && places[begin] == outside) ++begin;
  uint32_t leaps = found && places[begin + found - 1] != places[begin] + found - 1;
  for (int i = begin + 1, end = leaps ? 0 : begin + found; i < end; ++i) leaps |= places[i] - places[i - 1] - 1;
  if (!leaps) {
    for (int c = 0; c < kChannels; ++c) {
      if (found < line.count) std::memset(line.target + c * line.plane_bytes, fill[c], line.count);
      if (found) std::memcpy(line.target + c * line.plane_bytes + begin, source.plane(c) + places[begin], found);
    }
    return;
  }
  const uint32_t* const pixels = words.get();
  uint32_t picked[kStrip];
  for (int i = 0; i < line.count; ++i) picked[i] = pixels[static_cast<int>(places[i])];
#pragma GCC ivdep
  for (int i = 0; i < line.count; ++i) {
    for (int c = 0; c < kChannels; ++c) line.target[c * line.plane_bytes + i] = picked[i] >> 8 * c;
  }
}

// The weights of two neighbours that both lie inside. They fade to nothing past the edge.
struct Pair {
  int first;
  float near, far;

  PYLOADER_KERNEL Pair(float at, int size) {
    first = static_cast<int>(most(least(at, size - 2.0f), 0.0f));
    near = most(1 - std::abs(at - first), 0.0f);
    far = most((size > 1) - std::abs(at - first - 1), 0.0f);
  }
};

// With a fill, torchvision weighs a sample by its coverage once more: `fades` is then 1.
template <int kChannels>
PYLOADER_KERNEL void blend(const Planes source, Words& words, const Line line, const Colour fill, float fades) {
  int places[kStrip];
  uint32_t weights[5][kStrip];  // Each twice in its word. The last is the fill's.
  const auto doubled = [](float weight) {
    return static_cast<uint32_t>(static_cast<int>(weight)) << 16 | static_cast<int>(weight);
  };
  for (int i = 0; i < line.count; ++i) {
    const Pair x(line.across.at(i, line.y), source.width), y(line.down.at(i, line.y), source.height);
    const float covered = least((x.near + x.far) * (y.near + y.far), 1.0f);
    const float unit = 65535 * (1 - fades + fades * covered), above = y.near * unit, below = y.far * unit;
    places[i] = y.first * source.width + x.first;
    weights[0][i] = doubled(x.near * above), weights[1][i] = doubled(x.far * above);
    weights[2][i] = doubled(x.near * below), weights[3][i] = doubled(x.far * below);
    weights[4][i] = doubled(65535 - unit);
  }
  const uint32_t *const upper = words.get(), *const lower = upper + (source.height > 1 ? source.width : 0);
  uint64_t pairs[2][kStrip];
  for (int i = 0; i < line.count; ++i) {
    pairs[0][i] = load_unaligned<uint64_t>(upper + places[i]),
    pairs[1][i] = load_unaligned<uint64_t>(lower + places[i]);
  }
  uint32_t corners[5][kStrip];
  for (int i = 0; i < line.count; ++i) {
    for (int k = 0; k < 4; ++k)
      corners[k][i] = load_unaligned<uint32_t>(reinterpret_cast<uint8_t*>(pairs[k / 2] + i) + k % 2 * 4);
    corners[4][i] = std::bit_cast<uint32_t>(fill);
  }
  uint16_t mixed[2 * kStrip];  // Half a pixel each: two channels.
  for (int i = 0; i < 2 * line.count; ++i) {
    uint16_t low = 131, high = 131;  // To round, and for what the products lose.
    for (int k = 0; k < 5; ++k) {
      const auto half = [i](const uint32_t* words) {
        return load_unaligned<uint16_t>(reinterpret_cast<const uint8_t*>(words) + 2 * i);
      };
      low += times(half(corners[k]) << 8, half(weights[k])), high += times(half(corners[k]) & 0xff00, half(weights[k]));
    }
    mixed[i] = low >> 8 | (high & 0xff00);
  }
#pragma GCC ivdep
  for (int i = 0; i < line.count; ++i) {
    for (int c = 0; c < kChannels; ++c)
      line.target[c * line.plane_bytes + i] = load_unaligned<uint32_t>(mixed + 2 * i) >> 8 * c;
  }
}

template <int kChannels>
PYLOADER_KERNEL void warp_planes(const Planes source, const Warp warp, const Planes target) {
  const Colour fill = warp.fill.value_or(Colour{});
  Words words(source, fill);
  for (int x = 0, count; x < target.width; x += count) {
    const float first_x = x - 0.5 * (target.width - 1);
    const Track across(warp, 0, source.width, first_x), down(warp, 1, source.height, first_x);
    count = std::min(kStrip, target.width - x);
    for (int y = 0; y < target.height; ++y) {
      const Line line{
          across,         down, static_cast<float>(y - 0.5 * (target.height - 1)), count, target.row(0, y) + x,
          target.pixels()};
      warp.bilinear ? blend<kChannels>(source, words, line, fill, warp.fill.has_value())
                    : pick<kChannels>(source, words, line, fill);
    }
  }
}

}  // namespace

void warp(const Planes& source, const Warp& warp, const Planes& target) {
  if (std::max(source.width, source.height) > 1 << 21) throw StepError("it has a side too long to turn or shear");
  switch (source.channels) {
    case 1:
      return vectorised<warp_planes<1>>(source, warp, target);
    case 2:
      return vectorised<warp_planes<2>>(source, warp, target);
    case 3:
      return vectorised<warp_planes<3>>(source, warp, target);
    default:
      return vectorised<warp_planes<4>>(source, warp, target);
  }
}

}  // namespace pyloader
