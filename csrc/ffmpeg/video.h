#pragma once

#include <atomic>

#include "common/av_library.h"
#include "ffmpeg/decoder.h"
#include "ffmpeg/packets.h"

namespace pyloader {

class IndexedVideo final : public VideoTrack {
 public:
  explicit IndexedVideo(const MediaFile& file);

  void decode(const MediaFile& file, std::span<const size_t> frames, const Take& take) const override;
  size_t memory() const;

 private:
  struct Stamp {
    int64_t time;
    bool is_shown;
  };
  static constexpr uint32_t kNoRank = UINT32_MAX;

  bool has_seam(std::span<const uint32_t> order, std::span<const Stamp> stamps) const;
  bool order_by_times(const MediaFile& file, std::span<const Stamp> stamps);
  void order_by_decoding(const MediaFile& file, std::span<const Stamp> stamps);
  // The packets in the order in which their frames come out.
  std::vector<uint32_t> decode_first(const MediaFile& file, size_t count, Decoder& decoder, int& status);
  void set_order(std::span<const uint32_t> order, std::span<const Stamp> stamps);

  size_t key_before(size_t packet) const;
  // Decodes from a packet up to these frames. Returns whether all came, and were sound.
  bool decode_from(const MediaFile& file, size_t start, std::span<const size_t> frames, bool is_first_try,
                   const Take& take) const;

  static inline std::atomic<uint64_t> serials_{0};

  const uint64_t serial_ = ++serials_;
  Parameters parameters_;
  Packets packets_;
  std::vector<bool> is_key_;
  std::vector<uint32_t> ranks_;      // Of each packet in the order of display, with those that an edit list hides.
  std::vector<uint32_t> packet_of_;  // Each frame's.
  bool can_skip_ = false;
};

}  // namespace pyloader
