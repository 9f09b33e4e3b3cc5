#include "image/resample.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "image/resample_kernels.h"

namespace pyloader {
namespace {

// Without SSE 4.1 at compile time, std::floor is a long sequence or a call.
int floored(double value) {
  const int cut = static_cast<int>(value);
  return cut - (cut > value);
}

double weight_at(double distance, const Window& window) {
  const double x = std::abs(distance);
  if (window.filter == Filter::kBilinear) return std::max(0.0, 1 - x);
  const double a = window.antialias ? -0.5 : -0.75;  // As in Pillow, and in torch without antialiasing.
  return x < 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

bool picks_pixels(const Axis& axis, const Window& window) {
  return !axis.resamples() || window.filter < Filter::kBilinear;
}
double stretch(const Axis& axis, const Window& window) { return window.antialias ? std::max(axis.scale, 1.0) : 1; }
double radius(const Axis& axis, const Window& window) {
  return picks_pixels(axis, window) ? 0 : stretch(axis, window) * (window.filter == Filter::kBilinear ? 1 : 2);
}

void find_taps(const Axis& axis, const Window& window, Taps& taps) {
  const auto [low, high] = reach(axis, window);
  const double half = radius(axis, window), step = 1 / stretch(axis, window);
  taps.count = std::clamp(static_cast<int>(std::ceil(2 * half)), 1, high - low);
  taps.stride = (taps.count + 1) / 2 * 2;
  taps.first.resize(axis.size);
  taps.weights.assign(static_cast<size_t>(axis.size) * taps.stride, 0);
  std::vector<double> exact(taps.count);
  for (int i = 0; i < axis.size; ++i) {
    const int slot = axis.flipped ? axis.size - 1 - i : i;
    int16_t* const weights = taps.weights.data() + static_cast<size_t>(slot) * taps.stride;
    const double centre = axis.start + (i + 0.5) * axis.scale;
    if (half == 0) {
      const int at =
          axis.resamples() ? axis.nearest(i, window.filter != Filter::kNearest) : static_cast<int>(axis.start) + i;
      taps.first[slot] = std::clamp(at, low, high - 1);
      weights[0] = kOne;
      continue;
    }
    const int begin = floored(centre - half + 0.5), end = floored(centre + half + 0.5);
    const int first = taps.first[slot] = std::clamp(begin, low, high - taps.count);
    std::ranges::fill(exact, 0);
    double total = 0;
    for (int pixel = begin; pixel < end; ++pixel) {
      // Past an edge, an antialiasing filter is cut off, and a plain one repeats the edge.
      if (window.antialias && (pixel < low || pixel >= high)) continue;
      const double weight = weight_at((pixel + 0.5 - centre) * step, window);
      exact[std::clamp(pixel - first, 0, taps.count - 1)] += weight;
      total += weight;
    }
    // Rounding the running sum makes the weights add up to exactly one.
    double sum = 0;
    for (int k = 0, given = 0; k < taps.count; given += weights[k++]) {
      weights[k] = static_cast<int16_t>(floored((sum += exact[k]) * (kOne / total) + 0.5) - given);
    }
  }
}

void write_row(const uint8_t* row, int width, int pixel_bytes, const Canvas& canvas, uint8_t* target, bool vectors) {
  if (canvas.x_stride == pixel_bytes && (pixel_bytes == 1 || canvas.channel_stride == 1)) {
    std::memcpy(target, row, static_cast<size_t>(width) * pixel_bytes);
    return;
  }
  int x = 0;
  if (vectors && canvas.x_stride == 1)
    x = split_channels_avx2(row, width, canvas.channels, target, canvas.channel_stride);
  if (canvas.x_stride == 3 && canvas.channel_stride == 1 && canvas.channels == 3) {
    for (; x + 1 < width; ++x)
      std::memcpy(target + 3 * x, row + 4 * x, 4);  // The next pixel overwrites the spare byte.
  }
  for (; x < width; ++x) {
    for (int c = 0; c < canvas.channels; ++c)
      target[x * canvas.x_stride + c * canvas.channel_stride] = row[x * pixel_bytes + c];
  }
}

}  // namespace

std::pair<int, int> reach(const Axis& axis, const Window& window) {
  const double half = radius(axis, window);
  const int low = std::clamp(static_cast<int>(std::floor(axis.start - half)), axis.low, axis.high - 1);
  return {low, std::clamp(static_cast<int>(std::ceil(axis.start + axis.size * axis.scale + half)), low + 1, axis.high)};
}

void resample(const Picture& source, const Window& window, const Canvas& canvas, bool allow_vectors) {
  thread_local Taps across, down;
  thread_local Picture blended, narrowed;  // Two rows each: the vector kernel takes two at a time.
  const bool vectors = allow_vectors && has_avx2(), copies_across = !window.x.resamples() && !window.x.flipped;
  const int pixel_bytes = source.pixel_bytes, width = window.x.size;
  const auto [low, high] = reach(window.x, window);
  find_taps(window.y, window, down);
  if (!copies_across) find_taps(window.x, window, across);
  blended.resize(high - low, 2, pixel_bytes);
  narrowed.resize(width, 2, pixel_bytes);

  for (int y = 0; y < window.y.size; y += 2) {
    const int count = std::min(2, window.y.size - y);
    const uint8_t* rows[2];
    for (int k = 0; k < count; ++k) {
      rows[k] = source.row(down.first[y + k]) + static_cast<size_t>(low) * pixel_bytes;
      if (down.count == 1) continue;
      const int16_t* weights = down.weights.data() + static_cast<size_t>(y + k) * down.stride;
      blend_rows(rows[k], source.row_bytes(), weights, down.count, blended.row(k), blended.row_bytes(), vectors);
      rows[k] = blended.row(k);
    }
    if (count == 1) rows[1] = rows[0];
    if (!copies_across) {
      blend_pixels(rows, pixel_bytes, across, low, narrowed, vectors);
      rows[0] = narrowed.row(0), rows[1] = narrowed.row(1);
    }
    for (int k = 0; k < count; ++k)
      write_row(rows[k], width, pixel_bytes, canvas, canvas.data + (y + k) * canvas.y_stride, vectors);
  }
}

}  // namespace pyloader
