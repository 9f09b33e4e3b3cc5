#pragma once

#include <mutex>

#include "common/av_library.h"
#include "ffmpeg/decoder.h"
#include "ffmpeg/packets.h"

namespace pyloader {

class IndexedAudio final : public AudioTrack {
 public:
  explicit IndexedAudio(const MediaFile& file);

  Channels decode(const MediaFile& file, Form form, const std::optional<Part>& part) const override;
  size_t memory() const { return packets_.memory() + parameters_->extradata_size + 8 * packets_.count(); }

 private:
  using TakeFrame = std::function<void(size_t packet, const AVFrame&)>;

  // Decodes the packets from `first` up to `end`. Those from `lead` on only prepare the decoder.
  void decode_packets(const MediaFile& file, size_t lead, size_t first, size_t end, const TakeFrame& take) const;
  size_t lead_of(size_t packet) const;
  const std::vector<uint64_t>& starts(const MediaFile& file) const;
  Channels read_all(const MediaFile& file, Form form) const;
  Channels read(const MediaFile& file, bool mono, uint64_t begin, uint64_t end) const;
  void check_length(double length, Form form) const;

  Parameters parameters_;
  Packets packets_;
  int rate_ = 0;
  bool is_chained_ = false;      // Whether new headers come among its packets.
  std::optional<uint64_t> end_;  // The count of samples, where the decoder would give more.
  mutable std::mutex mutex_;
  mutable std::vector<uint64_t> starts_;  // Each packet's first sample, and then their number. Empty until known.
};

}  // namespace pyloader
