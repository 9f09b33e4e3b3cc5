// The inner loops of resampling, in fixed point. The AVX2 forms give the same bytes as the plain ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "image/picture.h"

namespace pyloader {

inline constexpr int kWeightBits = 14, kOne = 1 << kWeightBits;

// For each output pixel, its first source pixel and `count` weights, padded with a zero to an even `stride`.
struct Taps {
  int count = 0, stride = 0;
  std::vector<int> first;
  std::vector<int16_t> weights;
};

bool has_avx2();

// target[i] is the weighted sum of byte i of `count` rows.
void blend_rows(const uint8_t* first_row, size_t row_stride, const int16_t* weights, int count, uint8_t* target,
                size_t bytes, bool vectors);

// Resamples two rows, which start at source pixel `origin`, into the two rows of `target`.
void blend_pixels(const uint8_t* const rows[2], int pixel_bytes, const Taps& taps, int origin, Picture& target,
                  bool vectors);

// Writes pixels of four bytes to one plane for each channel. Returns how many it did; the caller does the last few.
int split_channels_avx2(const uint8_t* row, int width, int channels, uint8_t* target, ptrdiff_t plane_bytes);

}  // namespace pyloader
