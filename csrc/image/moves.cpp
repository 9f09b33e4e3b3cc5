// Edits that only copy bytes.

#include "image/edits.h"
#include "image/vectors.h"
#include "order/hash.h"

namespace pyloader {
namespace {

// In words, since rows may be short.
template <bool kReversed>
PYLOADER_KERNEL void copy_row(const uint8_t* __restrict source, uint8_t* __restrict target, int count) {
  if (count < 8) {
    for (int x = 0; x < count; ++x) target[x] = source[kReversed ? count - 1 - x : x];
  } else if (!kReversed && count > 64) {
    std::memcpy(target, source, count);
  } else if (count > 64) {
    for (ptrdiff_t x = 0; x < count; ++x) target[x] = source[count - 1 - x];
  } else {
    const auto copy = [&](int x) {
      const auto word = load_unaligned<uint64_t>(source + (kReversed ? count - 8 - x : x));
      const uint64_t turned = kReversed ? __builtin_bswap64(word) : word;
      std::memcpy(target + x, &turned, 8);
    };
    for (int x = 0; x < count - 8; x += 8) copy(x);
    copy(count - 8);
  }
}

template <bool kFlipped>
PYLOADER_KERNEL void place_rows(const Planes source, const Border border, const Window window, const Planes target) {
  const int left = static_cast<int>(window.x.start) - border.left, top = static_cast<int>(window.y.start) - border.top;
  const int width = target.width, begin = std::clamp(-left, 0, width), end = std::clamp(source.width - left, 0, width);
  const bool constant = border.edge == Edge::kConstant, upturned = window.y.flipped;
  for (int c = 0; c < target.channels; ++c) {
    if (constant && border.any()) std::memset(target.plane(c), border.fill[c], target.pixels());
    for (int y = 0; y < target.height; ++y) {
      const int row = inside(top + y, source.height, border.edge);
      if (row < 0) continue;
      const uint8_t* const from = source.row(c, row);
      uint8_t* const to = target.row(c, upturned ? target.height - 1 - y : y);
      if (begin < end) copy_row<kFlipped>(from + (left + begin), to + (kFlipped ? width - end : begin), end - begin);
      for (int x = 0; !constant && x < width; ++x) {
        if (x >= begin && x < end && (x = end) == width) break;
        to[kFlipped ? width - 1 - x : x] = from[inside(left + x, source.width, border.edge)];
      }
    }
  }
}

template <int kChannels, int kBytes>
PYLOADER_KERNEL void split_pixels(const uint8_t* __restrict pixels, uint8_t* __restrict planes, size_t count) {
#pragma GCC ivdep
  for (size_t i = 0; i < count; ++i) {
    for (int c = 0; c < kChannels; ++c) planes[c * count + i] = pixels[i * kBytes + c];
  }
}

template <int kChannels, int kBytes>
PYLOADER_KERNEL void join_pixels(const uint8_t* __restrict planes, uint8_t* __restrict pixels, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    uint32_t word = 0;
    for (int c = 0; c < kChannels; ++c) {
      kBytes == 4 ? word |= uint32_t{planes[c * count + i]} << 8 * c : pixels[i * kBytes + c] = planes[c * count + i];
    }
    if (kBytes == 4) std::memcpy(pixels + 4 * i, &word, 4);
  }
}

template <int kChannels, int kBytes>
void reorder(bool joins, const uint8_t* source, uint8_t* target, size_t count) {
  joins ? vectorised<join_pixels<kChannels, kBytes>>(source, target, count)
        : vectorised<split_pixels<kChannels, kBytes>>(source, target, count);
}

void reorder(bool joins, const uint8_t* source, uint8_t* target, const Planes& planes, int pixel_bytes) {
  const bool spare = pixel_bytes > planes.channels;
  const auto function = planes.channels == 1   ? (spare ? reorder<1, 4> : reorder<1, 1>)
                        : planes.channels == 2 ? (spare ? reorder<2, 4> : reorder<2, 2>)
                        : planes.channels == 3 ? (spare ? reorder<3, 4> : reorder<3, 3>)
                                               : reorder<4, 4>;
  function(joins, source, target, planes.pixels());
}

}  // namespace

int inside(int at, int size, Edge edge) {
  if (at >= 0 && at < size) return at;
  if (edge == Edge::kConstant) return -1;
  if (edge == Edge::kEdge || size == 1) return std::clamp(at, 0, size - 1);
  const int64_t period = 2 * int64_t{size} - (edge == Edge::kReflect ? 2 : 0), phase = (at % period + period) % period;
  return static_cast<int>(phase < size ? phase : period - phase - (edge == Edge::kSymmetric));
}

void place(const Planes& source, const Border& border, const Window& window, const Planes& target) {
  window.x.flipped ? vectorised<place_rows<true>>(source, border, window, target)
                   : vectorised<place_rows<false>>(source, border, window, target);
}

void split(const uint8_t* pixels, int pixel_bytes, const Planes& target) {
  reorder(false, pixels, target.data, target, pixel_bytes);
}

void join(const Planes& source, uint8_t* pixels, int pixel_bytes) {
  reorder(true, source.data, pixels, source, pixel_bytes);
}

void erase(const Patch& patch, const Planes& planes) {
  uint64_t words = patch.noise_key;
  for (int c = 0; c < planes.channels; ++c) {
    for (int y = 0; y < patch.height; ++y) {
      uint8_t* const row = planes.row(c, patch.top + y) + patch.left;
      if (patch.fill) std::memset(row, (*patch.fill)[c], patch.width);
      for (int x = 0; !patch.fill && x < patch.width; x += 8) {
        const uint64_t noise = scramble(words++);
        std::memcpy(row + x, &noise, std::min(8, patch.width - x));
      }
    }
  }
}

}  // namespace pyloader
