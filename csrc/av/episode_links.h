// Links for the fields of recorded episodes that a row does not hold itself.
#pragma once

#include <unordered_map>

#include "chunk/links.h"
#include "common/av_library.h"

namespace pyloader {

// Where one camera's episodes lie in its videos.
struct Camera {
  struct Episode {
    size_t file;
    double start, end;  // In seconds from that file's first frame.
  };

  std::vector<std::string> files;
  std::unordered_map<int64_t, Episode> episodes;
  int width, height;
  double tolerance;  // How many seconds a frame may be off its time.
};

// A path is an episode's number, a slash, and a time in it in microseconds. It gives that frame as an image file.
Links links_to_frames(const AvLibrary& library, Camera camera);

// A path is a key of these texts.
Links links_to_texts(std::unordered_map<std::string, std::string> texts);

}  // namespace pyloader
