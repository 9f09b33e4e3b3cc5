// JPEG and PNG. Each returns false, having decided nothing, for what it leaves to Pillow; all of it if the library was
// missing at the build. Damage is a DataError.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "image/picture.h"

namespace pyloader {

struct DecodeOptions {
  Mode mode = Mode::kRgb;
  bool exif = false;
  int64_t max_pixels = 89'478'485;
  bool size_only = false;  // The picture gets no pixels. A JPEG's size goes to `choose` alone.
};

inline bool is_transposed(int orientation) { return orientation >= 5; }

// The part of a JPEG to decode, in pixels of the image as shrunk by a factor of 1, 2, 4 or 8.
struct Region {
  int shrink = 1, left = 0, right = 0, top = 0, bottom = 0;
};

// Given the stored width and height, and the EXIF orientation, which is 1 unless it was asked for.
using ChooseRegion = std::function<Region(int width, int height, int orientation)>;

// The picture may start to the left of the region, and end to its right. `left` is set to where it starts.
bool decode_jpeg(std::span<const uint8_t> file, const DecodeOptions& options, const ChooseRegion& choose,
                 Picture& picture, int& left);

bool decode_png(std::span<const uint8_t> file, const DecodeOptions& options, Picture& picture);

extern const bool kHasJpeg, kHasPng;

}  // namespace pyloader
