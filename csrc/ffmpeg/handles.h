// FFmpeg's objects, owned; and what differs between its releases.
#pragma once

extern "C" {
#include <libavcodec/avcodec.h>
#include <libavformat/avformat.h>
#include <libavutil/pixdesc.h>
#include <libswscale/swscale.h>
}

#include <memory>
#include <new>
#include <string>

#include "common/error.h"

namespace pyloader {

template <auto free>
struct FreedBy {
  void operator()(auto* object) const { free(&object); }
};

using Packet = std::unique_ptr<AVPacket, FreedBy<av_packet_free>>;
using Frame = std::unique_ptr<AVFrame, FreedBy<av_frame_free>>;
using Parameters = std::unique_ptr<AVCodecParameters, FreedBy<avcodec_parameters_free>>;

template <class T>
T* allocated(T* object) {
  return object ? object : throw std::bad_alloc();
}

inline void check(int status, const char* what) {
  if (status >= 0) return;
  char reason[AV_ERROR_MAX_STRING_SIZE] = "";
  av_strerror(status, reason, sizeof reason);
  throw DataError(what + (" (" + std::string(reason) + ")"));
}

inline int channels_of(const auto& frame_or_parameters) {
#if LIBAVUTIL_VERSION_INT >= AV_VERSION_INT(57, 24, 100)
  return frame_or_parameters.ch_layout.nb_channels;
#else
  return frame_or_parameters.channels;
#endif
}

inline bool is_key(const AVFrame& frame) {
#ifdef AV_FRAME_FLAG_KEY
  return frame.flags & AV_FRAME_FLAG_KEY && frame.pict_type == AV_PICTURE_TYPE_I;
#else
  return frame.key_frame && frame.pict_type == AV_PICTURE_TYPE_I;
#endif
}

// Nine numbers, or null.
inline const int32_t* display_matrix(const AVStream& stream) {
#if LIBAVCODEC_VERSION_INT >= AV_VERSION_INT(60, 30, 100)
  const AVPacketSideData* found = av_packet_side_data_get(
      stream.codecpar->coded_side_data, stream.codecpar->nb_coded_side_data, AV_PKT_DATA_DISPLAYMATRIX);
  const uint8_t* data = found ? found->data : nullptr;
  const size_t size = found ? found->size : 0;
#else
  size_t size = 0;
  const uint8_t* data = av_stream_get_side_data(&stream, AV_PKT_DATA_DISPLAYMATRIX, &size);
#endif
  return size >= 9 * sizeof(int32_t) ? reinterpret_cast<const int32_t*>(data) : nullptr;
}

}  // namespace pyloader
