#pragma once

#include <cmath>
#include <cstdint>
#include <utility>

namespace pyloader {

enum class Filter { kNearest, kNearestExact, kBilinear, kBicubic };

// Any run of crops and flips, with one resize at most, along one axis. Output pixel i covers the source from
// start + i * scale to start + (i + 1) * scale.
struct Axis {
  double start = 0, scale = 1;
  int size = 0;
  int low = 0, high = 0;  // The filter reads no source pixel outside this range.
  bool flipped = false;   // The output is in reverse.
  int skipped = 0;        // Output pixels that were cropped off the start after the resize.
  bool mirrored = false;

  explicit Axis(int source_size = 0) : size(source_size), high(source_size) {}

  bool resamples() const { return scale != 1 || start != static_cast<int>(start); }

  void crop(int offset, int length) {
    if (flipped) offset = size - offset - length;
    start += offset * scale, skipped += offset;
    size = length;
  }

  // Only while it does not yet resample.
  void resize(int length) {
    low = static_cast<int>(start), high = low + size;
    scale = static_cast<double>(size) / length;
    size = length, skipped = 0;
  }

  // The same output, from a source of this size that is in reverse.
  void mirror(int source_size) {
    start = source_size - start - size * scale;
    low = source_size - std::exchange(high, source_size - low);
    flipped = !flipped, mirrored = true;
  }

  // The source pixel that output pixel i picks, before any flip. It rounds as torch does.
  int nearest(int i, bool from_centre) const {
    const double place = skipped + (mirrored ? size - 1 - i : i) + 0.5 * from_centre;
    const double within = std::floor(static_cast<float>(place * static_cast<float>(scale)));
    return std::lround(mirrored ? start + (size + skipped) * scale - 1 - within : start - skipped * scale + within);
  }

  // The same output, from a source that is smaller by this factor.
  void shrink(int factor) {
    start /= factor, scale /= factor;
    low /= factor, high = (high + factor - 1) / factor;
  }

  // The same output, from a source that lacks its first pixels.
  void shift(int missing) { start -= missing, low -= missing, high -= missing; }
};

struct Window {
  Axis x, y;
  Filter filter = Filter::kBilinear;
  bool antialias = true;

  Window(int width, int height) : x(width), y(height) {}
  bool resamples() const { return x.resamples() || y.resamples(); }
};

}  // namespace pyloader
