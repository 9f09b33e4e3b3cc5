#pragma once

#include <cstddef>
#include <cstdint>

#include "image/picture.h"
#include "image/window.h"

namespace pyloader {

// Where pixels go: channel c of pixel (x, y) is at data[x * x_stride + y * y_stride + c * channel_stride].
struct Canvas {
  uint8_t* data;
  int channels;
  ptrdiff_t x_stride, y_stride, channel_stride;
};

// The source pixels that the axis reads are from `first` up to `second`.
std::pair<int, int> reach(const Axis& axis, const Window& window);

// Crops, resizes, flips and changes layout in one pass, a row at a time. Any processor gives the same bytes.
void resample(const Picture& source, const Window& window, const Canvas& canvas, bool allow_vectors = true);

}  // namespace pyloader
