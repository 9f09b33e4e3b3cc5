#pragma once

#include <exception>
#include <string_view>

#include "ffmpeg/container.h"
#include "ffmpeg/handles.h"

namespace pyloader {

// Gives the packets of a file's main track of one type, in their order. It opens nothing that the file names.
class Demuxer {
 public:
  Demuxer(const MediaFile& file, AVMediaType type);
  Demuxer(const Demuxer&) = delete;

  const AVStream& stream() const { return *stream_; }
  Parameters parameters() const;
  bool is(std::string_view format) const { return std::string_view(format_->iformat->name).starts_with(format); }

  // From now on packets have their right positions and sizes, but their content is not read. Only for a plain mp4.
  void skip_content();
  // Null at the end. It lasts until the next call.
  const AVPacket* next();

  const Container container;

 private:
  static int read(void* self, uint8_t* target, int size);
  static int64_t seek(void* self, int64_t offset, int whence);
  static void free_io(AVIOContext** io);
  void check_reads(int status, const char* what) const;

  const MediaFile& file_;
  uint64_t position_ = 0;
  bool skips_content_ = false;
  std::exception_ptr failure_;  // It cannot pass through FFmpeg.
  std::unique_ptr<AVIOContext, FreedBy<free_io>> io_;
  std::unique_ptr<AVFormatContext, FreedBy<avformat_close_input>> format_;
  AVStream* stream_ = nullptr;
  Packet packet_{allocated(av_packet_alloc())};
};

}  // namespace pyloader
