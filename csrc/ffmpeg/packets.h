#pragma once

#include <map>
#include <vector>

#include "common/av_library.h"
#include "ffmpeg/handles.h"

namespace pyloader {

// Where a track's packets lie. They are then read with no demuxer, whose seeks are not exact.
class Packets {
 public:
  size_t count() const { return places_.size(); }
  uint32_t size(size_t number) const { return places_[number].size; }
  size_t memory() const { return places_.capacity() * sizeof(Place) + copied_bytes_; }

  void add(uint64_t offset, uint32_t size);
  // Looks for its content in the file. If it does not lie there in one piece, or `is_marked`, a copy is kept.
  void add(const MediaFile& file, const AVPacket& packet, bool is_marked);

  // Its timestamp is its number.
  Packet read(const MediaFile& file, size_t number) const;

 private:
  struct [[gnu::packed]] Place {
    uint64_t offset;
    uint32_t size;
  };

  std::vector<Place> places_;
  std::map<size_t, Packet> copies_;
  size_t copied_bytes_ = 0;
  int64_t last_position_ = -1;
};

}  // namespace pyloader
