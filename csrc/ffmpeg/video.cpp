#include "ffmpeg/video.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <set>

#include "ffmpeg/colours.h"
#include "ffmpeg/demuxer.h"

namespace pyloader {
namespace {

constexpr size_t kProbedPackets = 3;
constexpr const char* kUndecodable = "its video cannot be decoded";

// A decoder that has given the frames of all packets from `start` up to `next`.
struct Paused {
  uint64_t video = 0;
  size_t start = 0, next = 0;
  std::optional<Decoder> decoder;
};

// These have one frame in each packet.
bool is_modern(AVCodecID id) {
  return id == AV_CODEC_ID_H264 || id == AV_CODEC_ID_HEVC || id == AV_CODEC_ID_VP9 || id == AV_CODEC_ID_AV1;
}

// Whether no other frame refers to this one, as the headers of its NAL units say. Those lie behind their lengths.
bool is_disposable(const AVPacket& packet, const AVCodecParameters& codec) {
  const bool is_hevc = codec.codec_id == AV_CODEC_ID_HEVC;
  if ((!is_hevc && codec.codec_id != AV_CODEC_ID_H264) || codec.extradata_size < 23 || codec.extradata[0] != 1)
    return false;
  // In HEVC, a frame that its own temporal layer does not refer to may still serve a higher one.
  if (is_hevc && (codec.extradata[21] >> 3 & 7) != 1) return false;
  const int length_bytes = (codec.extradata[is_hevc ? 21 : 4] & 3) + 1;
  bool has_slice = false;
  for (int64_t at = 0, length; at < packet.size; at += length) {
    if (at + length_bytes >= packet.size) return false;
    length = 0;
    for (int i = 0; i < length_bytes; ++i) length = length << 8 | packet.data[at++];
    const int header = packet.data[at], type = is_hevc ? header >> 1 : header & 0x9f;
    const bool is_unused_slice = is_hevc ? type <= 8 && type % 2 == 0 : header == 1;
    const bool is_note =
        is_hevc ? type == 35 || type == 39 || type == 40 : type == 6 || type == 9;  // A delimiter or SEI.
    if (!is_unused_slice && !is_note) return false;
    has_slice |= is_unused_slice;
  }
  return has_slice;
}

// The matrix takes (x, y) to (ax + cy, bx + dy). Other angles go to the nearest right one.
int orientation_of(const int32_t* matrix) {
  if (!matrix) return 1;
  const int64_t a = matrix[0], b = matrix[1], c = matrix[3], d = matrix[4];
  if (std::abs(b) > std::abs(a)) return b > 0 ? (c > 0 ? 5 : 6) : (c > 0 ? 8 : 7);
  return a < 0 ? (d < 0 ? 3 : 2) : (d < 0 ? 4 : 1);
}

bool is_damaged(const AVFrame& frame) { return frame.decode_error_flags || frame.flags & AV_FRAME_FLAG_CORRUPT; }

void refuse_new_settings(const AVPacket& packet, const AVCodecParameters& codec) {
  size_t size = 0;
  const uint8_t* const data = av_packet_get_side_data(&packet, AV_PKT_DATA_NEW_EXTRADATA, &size);
  if (data && !std::ranges::equal(std::span(data, size), std::span(codec.extradata, codec.extradata_size))) {
    throw DataError("its codec's settings change midway. Encode it again, as one video");
  }
}

}  // namespace

IndexedVideo::IndexedVideo(const MediaFile& file) {
  Demuxer demuxer(file, AVMEDIA_TYPE_VIDEO);
  parameters_ = demuxer.parameters();
  if (int64_t{parameters_->width} * parameters_->height > kMostFramePixels) {
    throw DataError("its frames of " + std::to_string(parameters_->width) + " x " +
                    std::to_string(parameters_->height) + " pixels are past the limit of 8192 x 4352");
  }
  orientation = orientation_of(display_matrix(demuxer.stream()));
  const bool has_times = is_modern(parameters_->codec_id) && !demuxer.is("avi");
  const bool knows_places = has_times && demuxer.container.is_plain_mp4 && demuxer.is("mov");
  if (knows_places) demuxer.skip_content();
  std::vector<Stamp> stamps;
  while (const AVPacket* packet = demuxer.next()) {
    refuse_new_settings(*packet, *parameters_);
    if (stamps.empty() && !(packet->flags & AV_PKT_FLAG_KEY)) continue;  // What it refers to is missing.
    knows_places ? packets_.add(packet->pos, packet->size) : packets_.add(file, *packet, false);
    is_key_.push_back(packet->flags & AV_PKT_FLAG_KEY);
    const int64_t time = packet->pts == AV_NOPTS_VALUE || demuxer.is("avi") ? packet->dts : packet->pts;
    stamps.push_back({time, !(packet->flags & AV_PKT_FLAG_DISCARD)});
  }
  if (stamps.empty()) throw DataError("its video has no key frame");
  if (!has_times || !order_by_times(file, stamps)) order_by_decoding(file, stamps);
  if (packet_of_.empty()) throw DataError("its video has no frame");
  const double unit = av_q2d(demuxer.stream().time_base);
  for (const uint32_t packet : packet_of_) times.push_back(stamps[packet].time * unit);
  std::ranges::sort(times);
  for (const double first = times[0]; double& time : times) time -= first;
}

size_t IndexedVideo::memory() const {
  return packets_.memory() + parameters_->extradata_size + 4 * (ranks_.capacity() + packet_of_.capacity()) +
         8 * times.capacity();
}

std::vector<uint32_t> IndexedVideo::decode_first(const MediaFile& file, size_t count, Decoder& decoder, int& status) {
  std::vector<uint32_t> order;
  std::vector<bool> is_seen(count);
  const auto note = [&](const AVFrame& frame) {
    if (order.empty()) width = frame.width, height = frame.height;
    if (is_damaged(frame)) status = AVERROR_INVALIDDATA;
    if (static_cast<uint64_t>(frame.pts) >= count || is_seen[frame.pts]) return;
    is_seen[frame.pts] = true, order.push_back(frame.pts);
  };
  status = 0;
  for (size_t number = 0; number <= count && status >= 0; ++number) {
    const int own = decoder.send(number < count ? packets_.read(file, number).get() : nullptr, note);
    status = std::min(status, own);
  }
  return order;
}

// Where two videos were joined without encoding, their times may overlap, or have been pushed apart by one tick each.
bool IndexedVideo::has_seam(std::span<const uint32_t> order, std::span<const Stamp> stamps) const {
  std::vector<uint32_t> groups(order.size());
  std::inclusive_scan(is_key_.begin(), is_key_.end(), groups.begin(), std::plus(), uint32_t{0});
  std::vector<double> steps;
  for (size_t i = 1; i < order.size(); ++i) {
    if (groups[order[i]] < groups[order[i - 1]]) return true;
    steps.push_back(1.0 * stamps[order[i]].time - stamps[order[i - 1]].time);
  }
  std::ranges::sort(steps);
  return !steps.empty() && steps[0] * 8 < steps[steps.size() / 2];
}

// Timestamps are believed only if they fit what the first packets decode to. A stream that was copied out of a file
// with none has those of the order of decoding.
bool IndexedVideo::order_by_times(const MediaFile& file, std::span<const Stamp> stamps) {
  std::vector<uint32_t> order(stamps.size()), first;
  std::iota(order.begin(), order.end(), 0);
  const auto time_of = [&](uint32_t packet) { return stamps[packet].time; };
  std::ranges::sort(order, {}, time_of);
  if (order[0] != 0 || time_of(0) == AV_NOPTS_VALUE || std::ranges::adjacent_find(order, {}, time_of) != order.end()) {
    return false;
  }
  if (has_seam(order, stamps)) return false;
  const size_t count = std::min(kProbedPackets, order.size());
  std::ranges::copy_if(order, std::back_inserter(first), [&](uint32_t packet) { return packet < count; });
  Decoder decoder(*parameters_, false);
  if (int status; decode_first(file, count, decoder, status) != first || status < 0) return false;
  if (decoder.context().has_b_frames && std::ranges::is_sorted(order)) return false;
  set_order(order, stamps);
  can_skip_ = true;
  return true;
}

void IndexedVideo::order_by_decoding(const MediaFile& file, std::span<const Stamp> stamps) {
  Decoder decoder(*parameters_);
  int status;
  const std::vector<uint32_t> order = decode_first(file, stamps.size(), decoder, status);
  check(status, kUndecodable);
  set_order(order, stamps);
}

void IndexedVideo::set_order(std::span<const uint32_t> order, std::span<const Stamp> stamps) {
  ranks_.assign(stamps.size(), kNoRank);
  for (uint32_t rank = 0; const uint32_t packet : order) {
    ranks_[packet] = rank++;
    if (stamps[packet].is_shown) packet_of_.push_back(packet);
  }
}

// A frame that is shown before the key frame which precedes it belongs to an open group, and needs the one before.
size_t IndexedVideo::key_before(size_t packet) const {
  size_t key = packet;
  while (key > 0 && !(is_key_[key] && ranks_[key] <= ranks_[packet])) --key;
  return key;
}

bool IndexedVideo::decode_from(const MediaFile& file, size_t start, std::span<const size_t> frames, bool is_first_try,
                               const Take& take) const {
  std::multimap<int64_t, size_t> waiting;  // Places, by their packets.
  for (size_t place = 0; place < frames.size(); ++place) waiting.emplace(packet_of_[frames[place]], place);
  const size_t end = waiting.rbegin()->first + 1;
  // These refer to frames before the start, and nothing that is wanted refers to them.
  const auto is_leading = [&](size_t packet) {
    return packet < end && (ranks_[packet] == kNoRank || (start > 0 && ranks_[packet] < ranks_[start]));
  };
  // A window's frames are asked for one by one, and each goes on from the last if the same key frame leads to both.
  thread_local Paused paused;
  Paused own = std::exchange(paused, {});
  const bool goes_on = is_first_try && own.video == serial_ && own.start <= start && start < own.next &&
                       own.next <= size_t(waiting.begin()->first);
  if (!goes_on) {
    // AV1's decoder is slow to open, and keeps nothing past a key frame.
    own.video == serial_ && parameters_->codec_id == AV_CODEC_ID_AV1 ? own.decoder->reset()
                                                                     : void(own.decoder.emplace(*parameters_));
    own.video = serial_, own.start = own.next = start;
  }
  Decoder& decoder = *own.decoder;
  std::set<int64_t> due;  // A decoder may pass over a damaged frame, and make up one for others to refer to.
  bool is_sound = true, has_begun = start == 0 || goes_on;
  const auto note = [&](const AVFrame& frame) {
    if (is_leading(frame.pts)) return;
    due.erase(frame.pts);
    has_begun |= size_t(frame.pts) == start && is_key(frame);
    is_sound &= has_begun && !is_damaged(frame);
    const auto [first, last] = waiting.equal_range(frame.pts);
    if (first == last || !is_sound) return;
    const Picture& picture = to_picture(frame, width, height);
    for (auto one = first; one != last; ++one) take(one->second, picture);
    waiting.erase(first, last);
  };
  // After a start in an open group, H.264's decoder would otherwise drop the frames that it still holds at the end.
  if (parameters_->codec_id == AV_CODEC_ID_H264) decoder.context().flags2 |= AV_CODEC_FLAG2_SHOW_ALL;
  for (size_t number = own.next; number < end && is_sound; ++number) {
    const Packet packet = packets_.read(file, number);
    if (is_first_try && can_skip_ && !waiting.contains(number) && is_disposable(*packet, *parameters_)) continue;
    if (!is_leading(number)) due.insert(number);
    if (decoder.send(packet.get(), note) < 0 && !is_leading(number)) return false;
  }
  if (is_sound && due.empty() && waiting.empty() && std::is_sorted(&ranks_[own.start], ranks_.data() + end)) {
    own.next = end, paused = std::move(own);
    return true;
  }
  return is_sound && decoder.send(nullptr, note) >= 0 && is_sound && due.empty() && waiting.empty();
}

void IndexedVideo::decode(const MediaFile& file, std::span<const size_t> frames, const Take& take) const {
  for (size_t first = 0, end; first < frames.size(); first = end) {
    // Decoding goes on to the next frame unless a key frame lies between.
    size_t start = key_before(packet_of_.at(frames[first])), reached = packet_of_[frames[first]];
    for (end = first + 1; end < frames.size() && key_before(packet_of_.at(frames[end])) <= reached + 1; ++end) {
      start = std::min(start, key_before(packet_of_[frames[end]]));
      reached = std::max<size_t>(reached, packet_of_[frames[end]]);
    }
    const auto run = frames.subspan(first, end - first);
    const Take shifted = [&](size_t place, const Picture& picture) { take(first + place, picture); };
    // A file may call a frame a key frame that is none. A straight decode has the last word.
    if (!decode_from(file, start, run, true, shifted) && !decode_from(file, 0, run, false, shifted)) {
      throw DataError("it is damaged at or before frame " + std::to_string(run.back()));
    }
  }
}

}  // namespace pyloader
