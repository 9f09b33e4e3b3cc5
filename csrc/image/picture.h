#pragma once

#include <cstdint>
#include <string>

#include "common/buffer.h"
#include "common/error.h"

namespace pyloader {

// What a file's pixels are. A JPEG counts as colours, since it never holds labels.
enum class Content { kColours, kGreys, kPalette };

// Pixels, row by row. One channel takes a byte a pixel; two to four take four bytes, of which the spare ones are
// unused.
struct Picture {
  // Vector loads may reach this far past the last pixel.
  static constexpr size_t kSlack = 64;

  int width = 0, height = 0, pixel_bytes = 4;
  Buffer bytes;
  Content content = Content::kColours;
  int orientation = 1;  // The EXIF orientation that was followed.

  void resize(int new_width, int new_height, int new_pixel_bytes) {
    width = new_width, height = new_height, pixel_bytes = new_pixel_bytes;
    bytes.truncate(0);
    bytes.extend(row_bytes() * height + kSlack);
  }
  size_t row_bytes() const { return static_cast<size_t>(width) * pixel_bytes; }
  uint8_t* row(int y) const { return bytes.data() + y * row_bytes(); }
};

// What an image is decoded to. kOther is any other mode of Pillow's, which then does the decoding.
// kLabels is the stored values, as bytes or as 32-bit integers.
enum class Mode { kGrey, kRgb, kRgba, kPalette, kOther, kLabels };

inline void check_pixels(int64_t width, int64_t height, int64_t limit) {
  if (width < 1 || height < 1 || width > limit / height) {
    throw DataError("an image of " + std::to_string(width) + " x " + std::to_string(height) +
                    " pixels is empty, or past the limit of " + std::to_string(limit) + " (Decode's max_pixels)");
  }
}

// In place, with Pillow's weights and rounding.
inline void rgb_to_grey(Picture& picture) {
  uint8_t* const data = picture.bytes.data();
  for (size_t i = 0, count = static_cast<size_t>(picture.width) * picture.height; i < count; ++i) {
    data[i] = (19595 * data[4 * i] + 38470 * data[4 * i + 1] + 7471 * data[4 * i + 2] + 0x8000) >> 16;
  }
  picture.pixel_bytes = 1;
}

}  // namespace pyloader
