#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "image/picture.h"

namespace pyloader {

using Size = std::pair<int, int>;  // The width and the height.

// Pixels in someone else's memory, a channel after the other, as a tensor has them.
struct Planes {
  uint8_t* data = nullptr;
  int width = 0, height = 0, channels = 0;

  size_t pixels() const { return static_cast<size_t>(width) * height; }
  size_t bytes() const { return pixels() * channels; }
  uint8_t* plane(int channel) const { return data + channel * pixels(); }
  uint8_t* row(int channel, int y) const { return plane(channel) + static_cast<size_t>(y) * width; }
};

// Memory that a thread keeps from one image to the next. Kernels may read a little past its end.
inline Planes planes_in(Buffer& buffer, Size size, int channels) {
  Planes planes{nullptr, size.first, size.second, channels};
  buffer.truncate(0);
  planes.data = buffer.extend(planes.bytes() + Picture::kSlack);
  return planes;
}

// Frees those of a thread's buffers that a huge image has grown.
template <class... Buffers>
void drop_if_huge(Buffers&... buffers) {
  constexpr size_t kMostKeptBytes = size_t{64} << 20;
  (..., (buffers.capacity() > kMostKeptBytes ? void(Buffer(std::move(buffers))) : void()));
}

}  // namespace pyloader
