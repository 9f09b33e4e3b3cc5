// Edits that mix a pixel with its neighbours.

#include <cmath>
#include <vector>

#include "image/edits.h"
#include "image/vectors.h"

namespace pyloader {
namespace {

constexpr int kFractionBits = 7;  // Of a value between the two passes. The sum of two still fits 16 bits.

// In 65,536ths, by the distance from the centre. Each applies to a pair of pixels, so the centre's is halved. Those too
// small to show are left out.
std::vector<uint16_t> weights_for(int size, double sigma) {
  std::vector<double> exact{1};
  double total = 1;
  for (int k = 1; k <= size / 2; ++k) {
    const double weight = std::exp(-0.5 * (k / sigma) * (k / sigma));
    if (weight < 2e-4 * total) break;
    exact.push_back(weight), total += 2 * weight;
  }
  std::vector<uint16_t> weights(exact.size());
  double sum = 0;
  for (int k = exact.size() - 1, given = 0; k >= 0; given += weights[k--]) {
    weights[k] = (k ? std::lround((sum += exact[k]) / total * 65536) : 32768) - given;
  }
  return weights;
}

// Adds kCount pairs of lines to `sums`, or starts those at `first`. Passes are as long as registers allow.
template <class Value, int kCount, bool kStarts>
PYLOADER_KERNEL void add_pairs(const Value* const* pairs, const uint16_t* weights, uint16_t first,
                               uint16_t* __restrict sums, int width) {
  const Value* lines[2 * kCount];
  uint16_t factors[kCount];
  std::copy_n(pairs, 2 * kCount, lines), std::copy_n(weights, kCount, factors);
#pragma GCC ivdep
  for (int x = 0; x < width; ++x) {
    uint16_t sum = kStarts ? first : sums[x];
    for (int k = 0; k < kCount; ++k) {
      const uint16_t both = lines[2 * k][x] + lines[2 * k + 1][x];
      sum += times(sizeof(Value) == 1 ? both << kFractionBits : both, factors[k]);
    }
    sums[x] = sum;
  }
}

template <class Value>
PYLOADER_KERNEL void weigh(const Value* const* pairs, const uint16_t* weights, int count, uint16_t* sums, int width) {
  const uint16_t lost = std::min(count / 2, 48);  // Each product is rounded down.
  switch (count) {
    case 1:
      return add_pairs<Value, 1, true>(pairs, weights, lost, sums, width);
    case 2:
      return add_pairs<Value, 2, true>(pairs, weights, lost, sums, width);
    case 3:
      return add_pairs<Value, 3, true>(pairs, weights, lost, sums, width);
    case 4:
      return add_pairs<Value, 4, true>(pairs, weights, lost, sums, width);
  }
  add_pairs<Value, 5, true>(pairs, weights, lost, sums, width);
  for (int k = 5; k < count; ++k) add_pairs<Value, 1, false>(pairs + 2 * k, weights + k, 0, sums, width);
}

PYLOADER_KERNEL void blur_planes(const Planes source, const Blur blur, const Planes target) {
  const std::vector<uint16_t> across = weights_for(blur.kernel.first, blur.sigma),
                              down = weights_for(blur.kernel.second, blur.sigma);
  const int width = source.width, radius = across.size() - 1, reach = down.size() - 1;
  std::vector<uint16_t> lines(2 * static_cast<size_t>(width) + 2 * radius);
  uint16_t *const line = lines.data() + radius, *const sums = line + width + radius;
  std::vector<const uint8_t*> rows(2 * down.size());
  std::vector<const uint16_t*> columns;
  std::vector<int> mirrors, row_numbers;
  for (int k = 0; k <= radius; ++k) {
    columns.insert(columns.end(), {line - k, line + k});
    mirrors.insert(mirrors.end(), {inside(-k, width, Edge::kReflect), inside(width - 1 + k, width, Edge::kReflect)});
  }
  for (int y = -reach; y < source.height + reach; ++y) row_numbers.push_back(inside(y, source.height, Edge::kReflect));
  for (int c = 0; c < source.channels; ++c) {
    for (int y = 0; y < source.height; ++y) {
      for (int k = 0; k <= reach; ++k) {
        rows[2 * k] = source.row(c, row_numbers[y + reach - k]);
        rows[2 * k + 1] = source.row(c, row_numbers[y + reach + k]);
      }
      weigh(rows.data(), down.data(), reach + 1, line, width);
      for (int k = 1; k <= radius; ++k) line[-k] = line[mirrors[2 * k]], line[width - 1 + k] = line[mirrors[2 * k + 1]];
      weigh(columns.data(), across.data(), radius + 1, sums, width);
      uint8_t* __restrict const result = target.row(c, y);
      for (int x = 0; x < width; ++x) {
        result[x] = least<uint16_t>(static_cast<uint16_t>(sums[x] + (1 << (kFractionBits - 1))) >> kFractionBits, 255);
      }
    }
  }
}

// As one long line: the caller mends the pixels at the ends of each row.
template <class Mixing>
PYLOADER_KERNEL void sharpen_line(const uint8_t* __restrict middle, uint8_t* __restrict target, ptrdiff_t width,
                                  ptrdiff_t count, const Mixing mix) {
  const uint8_t *above = middle - width, *below = middle + width;
  for (ptrdiff_t i = 0; i < count; ++i) {
    const uint16_t sum = above[i - 1] + above[i] + above[i + 1] + middle[i - 1] + 5 * middle[i] + middle[i + 1] +
                         below[i - 1] + below[i] + below[i + 1];
    target[i] = mix(middle[i], static_cast<uint16_t>(sum + 6) / 13);
  }
}

}  // namespace

void blur(const Planes& source, const Blur& blur, const Planes& target) {
  vectorised<blur_planes>(source, blur, target);
}

void sharpen(const Planes& source, double factor, const Planes& target) {
  const ptrdiff_t width = source.width;
  if (width < 3 || source.height < 3) return void(std::memcpy(target.data, source.data, source.bytes()));
  for (int c = 0; c < source.channels; ++c) {
    with_mix(factor, [&]<class M>(M mix) {
      vectorised<sharpen_line<M>>(source.row(c, 1) + 1, target.row(c, 1) + 1, width, (source.height - 2) * width - 2,
                                  mix);
    });
    for (int y : {0, source.height - 1}) std::memcpy(target.row(c, y), source.row(c, y), width);
    for (int y = 1; y < source.height - 1; ++y) {
      for (ptrdiff_t x : {ptrdiff_t{0}, width - 1}) target.row(c, y)[x] = source.row(c, y)[x];
    }
  }
}

}  // namespace pyloader
