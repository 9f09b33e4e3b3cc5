#include "ffmpeg/colours.h"

#include <algorithm>
#include <array>
#include <vector>

namespace pyloader {
namespace {

constexpr size_t kKeptConverters = 4;
constexpr int kRowUnit = 32;  // swscale's vector code leaves a row's last pixels out unless it has room after them.

using Setting = std::array<int, 7>;
using Converter = std::unique_ptr<SwsContext, decltype(&sws_freeContext)>;

Converter new_converter(const AVFrame& frame, int width, int height) {
  const auto format = static_cast<AVPixelFormat>(frame.format);
  int flags = SWS_BICUBIC;  // As the ffmpeg program and torchcodec have it.
#ifndef __x86_64__
  if (width % 2) flags |= SWS_ACCURATE_RND;  // The quick converters in plain C work on pairs of pixels.
#endif
  // A palette is in one packet alone, which a seek may pass.
  Converter made(format == AV_PIX_FMT_PAL8 ? nullptr
                                           : sws_getContext(frame.width, frame.height, format, width, height,
                                                            AV_PIX_FMT_RGBA, flags, nullptr, nullptr, nullptr),
                 sws_freeContext);
  if (!made) throw DataError("its pixels cannot be converted to RGB");
  int *from, *to, is_full, to_full, brightness, contrast, saturation;
  if (sws_getColorspaceDetails(made.get(), &from, &is_full, &to, &to_full, &brightness, &contrast, &saturation) >= 0) {
    const int* const matrix = sws_getCoefficients(frame.colorspace);
    is_full |= frame.color_range == AVCOL_RANGE_JPEG;
    sws_setColorspaceDetails(made.get(), matrix, is_full, matrix, to_full, brightness, contrast, saturation);
  }
  return made;
}

}  // namespace

const Picture& to_picture(const AVFrame& frame, int width, int height) {
  thread_local std::vector<std::pair<Setting, Converter>> converters;
  thread_local Picture picture;
  const Setting setting{frame.width, frame.height, frame.format, frame.colorspace, frame.color_range, width, height};
  auto found = std::ranges::find(converters, setting, &std::pair<Setting, Converter>::first);
  if (found == converters.end()) {
    if (converters.size() == kKeptConverters) converters.erase(converters.begin());
    found = converters.emplace(converters.end(), setting, new_converter(frame, width, height));
  }
  picture.resize((width + kRowUnit) / kRowUnit * kRowUnit, height, 4);
  uint8_t* const planes[4] = {picture.row(0)};
  const int strides[4] = {static_cast<int>(picture.row_bytes())};
  check(sws_scale(found->second.get(), frame.data, frame.linesize, 0, frame.height, planes, strides),
        "its pixels cannot be converted to RGB");
  return picture;
}

}  // namespace pyloader
