#pragma once

#include <functional>

#include "ffmpeg/handles.h"

namespace pyloader {

inline constexpr int64_t kMostFramePixels = 8192 * 4352;

// One of FFmpeg's decoders, which works on the caller's thread alone.
class Decoder {
 public:
  using Take = std::function<void(const AVFrame&)>;

  // With `waits`, H.264's holds frames back for as long as the standard allows, and so drops none that comes late.
  explicit Decoder(const AVCodecParameters& parameters, bool waits = true);

  AVCodecContext& context() const { return *context_; }
  // Hands over the frames that are then ready, and returns FFmpeg's status. Null asks for all that are held back.
  int send(const AVPacket* packet, const Take& take);
  void reset() { avcodec_flush_buffers(context_.get()); }

 private:
  std::unique_ptr<AVCodecContext, FreedBy<avcodec_free_context>> context_;
  Frame frame_{allocated(av_frame_alloc())};
};

}  // namespace pyloader
