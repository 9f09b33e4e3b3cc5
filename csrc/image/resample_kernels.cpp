#include "image/resample_kernels.h"

#include <algorithm>

#if defined(__x86_64__)
#include <immintrin.h>
#define PYLOADER_AVX2 __attribute__((target("avx2")))
#endif

namespace pyloader {
namespace {

uint8_t to_byte(int sum) { return static_cast<uint8_t>(std::clamp((sum + kOne / 2) >> kWeightBits, 0, 255)); }

#ifdef PYLOADER_AVX2

PYLOADER_AVX2 inline __m256i load(const uint8_t* bytes) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes));
}
PYLOADER_AVX2 inline __m256i weight_pair(const int16_t* weights) {
  return _mm256_set1_epi32(load_unaligned<int32_t>(weights));
}
PYLOADER_AVX2 inline __m256i to_words(__m256i low, __m256i high) {
  return _mm256_packs_epi32(_mm256_srai_epi32(low, kWeightBits), _mm256_srai_epi32(high, kWeightBits));
}

// Bytes of two rows are interleaved, so that one multiply-add applies two weights. A kCount of 0 takes `any_count`.
template <int kCount>
PYLOADER_AVX2 size_t blend_rows_avx2(const uint8_t* first_row, size_t row_stride, const int16_t* __restrict weights,
                                     int any_count, uint8_t* __restrict target, size_t bytes) {
  if (bytes < 32) return 0;
  const int count = kCount ? kCount : any_count;
  const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(kOne / 2);
  for (size_t next = 0; next < bytes; next += 32) {
    const size_t i = std::min(next, bytes - 32);
    __m256i sums[4] = {half, half, half, half};
    for (int k = 0; k < count; k += 2) {
      const __m256i one = load(first_row + k * row_stride + i), pair = weight_pair(weights + k);
      const __m256i other = k + 1 < count ? load(first_row + (k + 1) * row_stride + i) : zero;
      const __m256i low = _mm256_unpacklo_epi8(one, other), high = _mm256_unpackhi_epi8(one, other);
      sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), pair));
      sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), pair));
      sums[2] = _mm256_add_epi32(sums[2], _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), pair));
      sums[3] = _mm256_add_epi32(sums[3], _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), pair));
    }
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(target + i),
                        _mm256_packus_epi16(to_words(sums[0], sums[1]), to_words(sums[2], sums[3])));
  }
  return bytes;
}

// One row in each half of a vector, and two source pixels for each multiply-add. A kStride of 0 takes the taps' own.
template <int kStride>
PYLOADER_AVX2 int blend_pixels_avx2(const uint8_t* const rows[2], const Taps& taps, int origin, Picture& target) {
  const __m256i by_channel =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1));
  const __m256i second_pair = _mm256_add_epi8(by_channel, _mm256_set1_epi16(8));
  const int stride = kStride ? kStride : taps.stride, width = target.width;
  const uint8_t *const upper = rows[0], *const lower = rows[1];
  uint8_t *const upper_target = target.row(0), *const lower_target = target.row(1);
  const int* const first = taps.first.data();
  const int16_t* weights = taps.weights.data();
  int x = 0;
  for (; x + 4 <= width; x += 4) {
    __m256i sums[4];
    for (int p = 0; p < 4; ++p, weights += stride) {
      sums[p] = _mm256_set1_epi32(kOne / 2);
      for (int k = 0; k < stride; k += 4) {
        const size_t at = 4 * static_cast<size_t>(first[x + p] - origin + k);
        const __m256i pixels = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(lower + at),
                                                   reinterpret_cast<const __m128i*>(upper + at));
        sums[p] = _mm256_add_epi32(
            sums[p], _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, by_channel), weight_pair(weights + k)));
        if (k + 2 == stride) break;
        sums[p] = _mm256_add_epi32(
            sums[p], _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, second_pair), weight_pair(weights + k + 2)));
      }
    }
    _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(lower_target + 4 * x),
                         reinterpret_cast<__m128i*>(upper_target + 4 * x),
                         _mm256_packus_epi16(to_words(sums[0], sums[1]), to_words(sums[2], sums[3])));
  }
  return x;
}

#endif

}  // namespace

#ifdef PYLOADER_AVX2

bool has_avx2() { return __builtin_cpu_supports("avx2"); }

template <int kChannels>
PYLOADER_AVX2 static int split_channels(const uint8_t* row, int width, int any_channels, uint8_t* target,
                                        ptrdiff_t plane_bytes) {
  const int channels = kChannels ? kChannels : any_channels;
  const __m256i by_channel =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  int x = 0;
  for (; x + 8 <= width; x += 8) {
    alignas(32) uint64_t planes[4];
    _mm256_store_si256(reinterpret_cast<__m256i*>(planes),
                       _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(load(row + 4 * x), by_channel),
                                                   _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    for (int c = 0; c < channels; ++c) std::memcpy(target + c * plane_bytes + x, &planes[c], 8);
  }
  return x;
}

int split_channels_avx2(const uint8_t* row, int width, int channels, uint8_t* target, ptrdiff_t plane_bytes) {
  return (channels == 3 ? split_channels<3> : split_channels<0>)(row, width, channels, target, plane_bytes);
}

#else

bool has_avx2() { return false; }
int split_channels_avx2(const uint8_t*, int, int, uint8_t*, ptrdiff_t) { return 0; }

#endif

void blend_rows(const uint8_t* first_row, size_t row_stride, const int16_t* weights, int count, uint8_t* target,
                size_t bytes, [[maybe_unused]] bool vectors) {
  size_t i = 0;
#ifdef PYLOADER_AVX2
  constexpr decltype(&blend_rows_avx2<0>) kByCount[] = {blend_rows_avx2<2>, blend_rows_avx2<3>, blend_rows_avx2<4>};
  if (vectors) {
    i = (count >= 2 && count <= 4 ? kByCount[count - 2] : blend_rows_avx2<0>)(first_row, row_stride, weights, count,
                                                                              target, bytes);
  }
#endif
  // In blocks, with the rows in the outer loop, which compilers vectorise.
  for (constexpr size_t kBlock = 256; i < bytes; i += kBlock) {
    const size_t size = std::min(kBlock, bytes - i);
    int sums[kBlock] = {};
    for (int k = 0; k < count; ++k) {
      for (size_t j = 0; j < size; ++j) sums[j] += weights[k] * first_row[k * row_stride + i + j];
    }
    for (size_t j = 0; j < size; ++j) target[i + j] = to_byte(sums[j]);
  }
}

void blend_pixels(const uint8_t* const rows[2], int pixel_bytes, const Taps& taps, int origin, Picture& target,
                  [[maybe_unused]] bool vectors) {
  int x = 0;
#ifdef PYLOADER_AVX2
  if (vectors && pixel_bytes == 4) {
    x = (taps.stride == 2   ? blend_pixels_avx2<2>
         : taps.stride == 4 ? blend_pixels_avx2<4>
                            : blend_pixels_avx2<0>)(rows, taps, origin, target);
  }
#endif
  for (; x < target.width; ++x) {
    const int16_t* weights = taps.weights.data() + static_cast<size_t>(x) * taps.stride;
    for (int y = 0; y < 2; ++y) {
      const uint8_t* pixels = rows[y] + static_cast<size_t>(taps.first[x] - origin) * pixel_bytes;
      for (int c = 0; c < pixel_bytes; ++c) {
        int sum = 0;
        for (int k = 0; k < taps.count; ++k) sum += weights[k] * pixels[k * pixel_bytes + c];
        target.row(y)[x * pixel_bytes + c] = to_byte(sum);
      }
    }
  }
}

}  // namespace pyloader
