// The interface between the engine and the module that links to FFmpeg. They share no other type but their errors.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "image/picture.h"

namespace pyloader {

// The bytes of a file of video or audio.
class MediaFile {
 public:
  virtual ~MediaFile() = default;
  virtual uint64_t size() const = 0;
  // Throws if the range reaches past the end.
  virtual void read(uint64_t offset, size_t size, uint8_t* target) const = 0;
  // Equal only for the same content. Indexes are kept under it.
  virtual uint64_t fingerprint() const = 0;
};

// A track is an index, and any number of threads may decode through it. Damage is a DataError.
class VideoTrack {
 public:
  // Gets a frame's place among those asked for, and its pixels as stored, in RGB. Rows may be longer than `width`.
  using Take = std::function<void(size_t place, const Picture&)>;

  virtual ~VideoTrack() = default;
  // Frames are numbered as they are shown, and `frames` must not fall. `take` may get one again.
  virtual void decode(const MediaFile& file, std::span<const size_t> frames, const Take& take) const = 0;

  int width = 0, height = 0;  // As stored.
  int orientation = 1;        // How it is to be turned, numbered as in EXIF.
  std::vector<double> times;  // Of each frame, in seconds from the first. There is at least one.
};

class AudioTrack {
 public:
  static constexpr double kMostSamples = 1 << 28;  // Decoded at once, of all channels, before resampling and after it.

  struct Form {
    int rate;
    bool mono;
  };
  // Given the number of samples, says which are wanted: the first, and how many.
  struct Part {
    uint64_t most;
    std::function<std::pair<uint64_t, uint64_t>(uint64_t samples)> choose;
  };
  using Channels = std::vector<std::vector<float>>;

  virtual ~AudioTrack() = default;
  virtual Channels decode(const MediaFile& file, Form form, const std::optional<Part>& part) const = 0;

  int channels = 0;
  double seconds = 0;  // From its packets, and so within a few of theirs.
};

class AvLibrary {
 public:
  static constexpr const char* kCapsuleName = "pyloader.av.1";

  virtual ~AvLibrary() = default;
  virtual std::shared_ptr<const VideoTrack> video(const MediaFile& file) const = 0;
  virtual std::shared_ptr<const AudioTrack> audio(const MediaFile& file) const = 0;
};

}  // namespace pyloader
