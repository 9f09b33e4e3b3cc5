#include "image/ppm.h"

#include <cstdio>

#include "common/text.h"
#include "image/vectors.h"

namespace pyloader {
namespace {

std::string ppm_header(int width, int height) {
  return "P6\n" + std::to_string(width) + " " + std::to_string(height) + "\n255\n";
}

PYLOADER_KERNEL void drop_fourth_bytes(const uint8_t* __restrict from, uint8_t* __restrict to, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    for (size_t byte = 0; byte < 3; ++byte) to[3 * i + byte] = from[4 * i + byte];
  }
}

// Each pixel is read with the byte before it, which must exist. The fourth byte is opaque.
void add_fourth_bytes(const uint8_t* __restrict from, uint8_t* __restrict to, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const uint32_t pixel = load_unaligned<uint32_t>(from - 1 + 3 * i) >> 8 | 0xff000000;
    std::memcpy(to + 4 * i, &pixel, 4);
  }
}

}  // namespace

void append_ppm(const Picture& picture, int width, Buffer& target) {
  const std::string header = ppm_header(width, picture.height);
  target.append(header.data(), header.size());
  uint8_t* const to = target.extend(size_t{3} * width * picture.height);
  for (int y = 0; y < picture.height; ++y) {
    vectorised<drop_fourth_bytes>(picture.row(y), to + size_t{3} * width * y, width);
  }
}

bool decode_ppm(std::span<const uint8_t> file, const DecodeOptions& options, Picture& picture) {
  if (options.mode != Mode::kRgb && options.mode != Mode::kRgba && options.mode != Mode::kGrey) return false;
  const std::string start(as_text(file).substr(0, 32));
  int width, height;
  if (std::sscanf(start.c_str(), "P6 %9d %9d", &width, &height) != 2 || width < 1 || height < 1) return false;
  const std::string header = ppm_header(width, height);
  const size_t count = static_cast<size_t>(width) * height;
  if (!start.starts_with(header) || file.size() != header.size() + 3 * count) return false;
  check_pixels(width, height, options.max_pixels);
  picture.width = width, picture.height = height, picture.content = Content::kColours, picture.orientation = 1;
  if (options.size_only) return true;
  picture.resize(width, height, 4);
  add_fourth_bytes(file.data() + header.size(), picture.row(0), count);
  if (options.mode == Mode::kGrey) rgb_to_grey(picture);
  return true;
}

}  // namespace pyloader
