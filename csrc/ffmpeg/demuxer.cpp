#include "ffmpeg/demuxer.h"

#include <algorithm>

namespace pyloader {
namespace {

constexpr int kBufferBytes = 32 << 10;
constexpr const char* kFormats = "mov,matroska,avi,wav,flac,mp3,ogg";

}  // namespace

Demuxer::Demuxer(const MediaFile& file, AVMediaType type) : container(file), file_(file) {
  auto* const buffer = static_cast<uint8_t*>(allocated(av_mallocz(kBufferBytes)));
  io_.reset(allocated(avio_alloc_context(buffer, kBufferBytes, 0, this, read, nullptr, seek)));
  AVFormatContext* format = allocated(avformat_alloc_context());
  format->pb = io_.get();
  format->format_whitelist = allocated(av_strdup(kFormats));
  format->io_open = [](AVFormatContext*, AVIOContext**, const char*, int, AVDictionary**) { return AVERROR(EPERM); };
  const int status = avformat_open_input(&format, "", nullptr, nullptr);
  format_.reset(format);
  check_reads(status, "it is not mp4, mkv, webm, avi, wav, flac, mp3, ogg, opus or m4a, or its header is damaged");
  for (AVStream* stream : std::span(format->streams, format->nb_streams)) {
    stream->discard = AVDISCARD_ALL;
    if (stream->codecpar->codec_type != type || stream->disposition & AV_DISPOSITION_ATTACHED_PIC) continue;
    if (!stream_ || stream->disposition & ~stream_->disposition & AV_DISPOSITION_DEFAULT) stream_ = stream;
  }
  if (!stream_) throw DataError(type == AVMEDIA_TYPE_VIDEO ? "it has no video" : "it has no sound");
  stream_->discard = AVDISCARD_DEFAULT;
}

Parameters Demuxer::parameters() const {
  Parameters copy(allocated(avcodec_parameters_alloc()));
  check(avcodec_parameters_copy(copy.get(), stream_->codecpar), "its header cannot be read");
  return copy;
}

void Demuxer::skip_content() {
  skips_content_ = true;
  format_->flags |= AVFMT_FLAG_NOPARSE | AVFMT_FLAG_NOFILLIN;
}

const AVPacket* Demuxer::next() {
  do {
    av_packet_unref(packet_.get());
    const int status = av_read_frame(format_.get(), packet_.get());
    check_reads(status == AVERROR_EOF ? 0 : status, "it is damaged or cut short");
    if (status == AVERROR_EOF) return nullptr;
  } while (packet_->stream_index != stream_->index || packet_->size == 0);
  // These two are read in pieces of one size, so their last is always short.
  if (packet_->flags & AV_PKT_FLAG_CORRUPT && !is("wav") && !is("mp3")) refuse_cut();
  return packet_.get();
}

void Demuxer::check_reads(int status, const char* what) const {
  if (failure_) std::rethrow_exception(failure_);
  check(status, what);
}

int Demuxer::read(void* self, uint8_t* target, int size) {
  Demuxer& own = *static_cast<Demuxer*>(self);
  if (own.position_ >= own.container.size) return AVERROR_EOF;
  size = std::min<uint64_t>(size, own.container.size - own.position_);
  try {
    if (!own.skips_content_) own.file_.read(own.position_, size, target);
  } catch (...) {
    own.failure_ = std::current_exception();
    return AVERROR(EIO);
  }
  own.position_ += size;
  return size;
}

int64_t Demuxer::seek(void* self, int64_t offset, int whence) {
  Demuxer& own = *static_cast<Demuxer*>(self);
  if (whence & AVSEEK_SIZE) return own.container.size;
  return (whence & ~AVSEEK_FORCE) == SEEK_SET && offset >= 0 ? own.position_ = offset : AVERROR(EINVAL);
}

void Demuxer::free_io(AVIOContext** io) {
  av_freep(&(*io)->buffer);
  avio_context_free(io);
}

}  // namespace pyloader
