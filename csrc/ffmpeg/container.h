// What a container's outer structure shows. FFmpeg takes a file that is cut short for a shorter one.
#pragma once

#include <optional>

#include "common/av_library.h"

namespace pyloader {

struct Container {
  // Throws DataError if the file ends before its structure does.
  explicit Container(const MediaFile& file);

  uint64_t size;                                          // Without the tags at the end of an mp3 or a FLAC file.
  bool is_plain_mp4 = false;                              // If so, its header says where each packet lies.
  std::optional<std::pair<uint64_t, uint64_t>> wav_data;  // The offset and the size of its samples.
};

[[noreturn]] void refuse_cut();

}  // namespace pyloader
