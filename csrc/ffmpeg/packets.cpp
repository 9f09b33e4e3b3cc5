#include "ffmpeg/packets.h"

#include <algorithm>
#include <cstring>

#include "ffmpeg/container.h"

namespace pyloader {
namespace {

constexpr size_t kMostPackets = 1 << 24;
constexpr uint64_t kLongestLead = 1024;  // The headers of a block or a page.

}  // namespace

void Packets::add(uint64_t offset, uint32_t size) {
  if (count() == kMostPackets) throw DataError("it has more than " + std::to_string(kMostPackets) + " packets");
  places_.push_back({offset, size});
}

void Packets::add(const MediaFile& file, const AVPacket& packet, bool is_marked) {
  // The packets of one block or page all have its position.
  const bool follows = packet.pos < 0 || packet.pos == last_position_;
  const uint64_t last_end = places_.empty() ? 0 : places_.back().offset + places_.back().size;
  const uint64_t start = std::min<uint64_t>(follows ? last_end : packet.pos, file.size());
  if (!follows) last_position_ = packet.pos;
  Buffer near;
  const uint64_t size = std::min(packet.size + kLongestLead, file.size() - start);
  file.read(start, size, near.extend(size));
  const bool is_first = size >= uint64_t(packet.size) && !std::memcmp(near.data(), packet.data, packet.size);
  const void* const found = is_first ? near.data() : memmem(near.data(), size, packet.data, packet.size);
  if (!found || is_marked) {
    Packet& copy = copies_[count()] = Packet(allocated(av_packet_alloc()));
    check(av_new_packet(copy.get(), packet.size), "it has a packet that is too large");
    check(av_packet_copy_props(copy.get(), &packet), "it has a packet that is too large");
    std::memcpy(copy->data, packet.data, packet.size);
    copied_bytes_ += packet.size + 4 * sizeof packet;
  }
  add(start + (found ? static_cast<const uint8_t*>(found) - near.data() : 0), packet.size);
}

Packet Packets::read(const MediaFile& file, size_t number) const {
  const auto copy = copies_.find(number);
  Packet packet(allocated(copy == copies_.end() ? av_packet_alloc() : av_packet_clone(copy->second.get())));
  if (copy == copies_.end()) {
    const Place place = places_[number];
    if (place.offset > file.size() || place.size > file.size() - place.offset) refuse_cut();
    check(av_new_packet(packet.get(), place.size), "it has a packet that is too large");
    file.read(place.offset, place.size, packet->data);
  }
  packet->pts = packet->dts = number;
  return packet;
}

}  // namespace pyloader
