#pragma once

#include "common/av_library.h"
#include "gather/row_decoder.h"
#include "image/steps.h"

namespace pyloader {

// Which frames a clip has. Its draw is part of what a resumed job relies on.
struct Clip {
  int64_t frames;
  int64_t stride = 0;  // With neither this nor `fps`, they are spread evenly over the video.
  double fps = 0;
  uint64_t label = 0;
  std::string sharers = {};  // The fields that must get the same frames, if there are several.

  std::vector<size_t> choose(std::span<const double> times, uint64_t key) const;
};

// Decodes a clip's frames, and applies each view's steps to them with one draw. Its outputs are as an ImageDecoder's,
// with the frames before the channels.
class ClipDecoder final : public RowDecoder {
 public:
  struct Options {
    const AvLibrary* library;
    Path column;
    Clip clip;
    std::vector<Steps> views;
    DType dtype, rectangle_dtype;
  };

  explicit ClipDecoder(Options options);

  void decode(std::span<const Value> values, uint64_t key, const Allocate& allocate) const override;
  std::string subject() const override { return "file"; }
  bool seeks() const override { return true; }
  bool needs_measuring() const override;
  size_t measure(std::span<const Value> values, uint64_t key) const override;

 private:
  Shape draw_view(size_t view, const VideoTrack& video, uint64_t key, Drawn& drawn) const;

  Options options_;
};

}  // namespace pyloader
