// Binary PPM of 8 bits with a plain header, in which a decoded frame of a video passes as an image file.
#pragma once

#include "image/codecs.h"

namespace pyloader {

// The picture has four bytes a pixel. Its rows may be longer than `width`.
void append_ppm(const Picture& picture, int width, Buffer& target);

// False for any other file, and for the modes that are left to Pillow.
bool decode_ppm(std::span<const uint8_t> file, const DecodeOptions& options, Picture& picture);

}  // namespace pyloader
