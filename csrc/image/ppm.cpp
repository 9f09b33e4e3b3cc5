#include "image/ppm.h"

#include <cstdio>

#include "common/text.h"

namespace pyloader {
namespace {

std::string ppm_header(int width, int height) {
  return "P6\n" + std::to_string(width) + " " + std::to_string(height) + "\n255\n";
}

}  // namespace

// Both directions move a pixel as four bytes, which takes one load and one store.
void append_ppm(const Picture& picture, int width, Buffer& target) {
  const std::string header = ppm_header(width, picture.height);
  target.append(header.data(), header.size());
  uint8_t* to = target.extend(size_t{3} * width * picture.height + 1);
  for (int y = 0; y < picture.height; ++y) {
    const uint8_t* const from = picture.row(y);
    for (int x = 0; x < width; ++x, to += 3) std::memcpy(to, from + 4 * x, 4);
  }
  target.truncate(target.size() - 1);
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
  const uint8_t* const from = file.data() + header.size() - 1;  // Each is read with the byte before it.
  uint8_t* const to = picture.row(0);
  for (size_t i = 0; i < count; ++i) {
    const uint32_t pixel = load_unaligned<uint32_t>(from + 3 * i) >> 8 | 0xff000000;
    std::memcpy(to + 4 * i, &pixel, 4);
  }
  if (options.mode == Mode::kGrey) rgb_to_grey(picture);
  return true;
}

}  // namespace pyloader
