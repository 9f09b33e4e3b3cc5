#include "ffmpeg/decoder.h"

namespace pyloader {

Decoder::Decoder(const AVCodecParameters& parameters, bool waits) {
  const AVCodecID id = parameters.codec_id;
  // FFmpeg's own decoder of Opus gives other samples for speech than the reference does.
  const AVCodec* codec = id == AV_CODEC_ID_OPUS ? avcodec_find_decoder_by_name("libopus") : nullptr;
  if (!codec) codec = avcodec_find_decoder(id);
  if (!codec) throw DataError(std::string("this FFmpeg has no decoder for its codec, ") + avcodec_get_name(id));
  context_.reset(allocated(avcodec_alloc_context3(codec)));
  check(avcodec_parameters_to_context(context_.get(), &parameters), "its header cannot be read");
  context_->thread_count = 1;
  context_->max_pixels = kMostFramePixels;
  context_->flags |= AV_CODEC_FLAG_UNALIGNED;  // Or a crop on the left may be left out.
  if (id == AV_CODEC_ID_OPUS) context_->request_sample_fmt = AV_SAMPLE_FMT_FLT;
  // Decoders hide damage unless they are told not to. H.264's marks the frame, and would fail at a sound open group.
  if (id == AV_CODEC_ID_H264 && waits) context_->strict_std_compliance = FF_COMPLIANCE_STRICT;
  if (id != AV_CODEC_ID_H264) context_->err_recognition = AV_EF_EXPLODE | (id == AV_CODEC_ID_FLAC ? AV_EF_CRCCHECK : 0);
  check(avcodec_open2(context_.get(), codec, nullptr), "its header cannot be decoded");
}

int Decoder::send(const AVPacket* packet, const Take& take) {
  int status = avcodec_send_packet(context_.get(), packet);
  while (status >= 0 && (status = avcodec_receive_frame(context_.get(), frame_.get())) >= 0) take(*frame_);
  av_frame_unref(frame_.get());
  return status == AVERROR(EAGAIN) || status == AVERROR_EOF ? 0 : status;
}

}  // namespace pyloader
