#include "ffmpeg/container.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <string_view>

namespace pyloader {
namespace {

constexpr uint64_t kMostParts = 1 << 20;  // Boxes or chunks. Those after so many are not looked at.

std::string text_at(const MediaFile& file, uint64_t offset, uint64_t most) {
  std::string text(offset < file.size() ? std::min(most, file.size() - offset) : 0, 0);
  if (!text.empty()) file.read(offset, text.size(), reinterpret_cast<uint8_t*>(text.data()));
  return text;
}

uint64_t big_endian(std::string_view bytes) {
  return std::accumulate(bytes.begin(), bytes.end(), uint64_t{0},
                         [](uint64_t sum, uint8_t byte) { return sum << 8 | byte; });
}

// A program that writes to a pipe cannot know the size, and gives 0 or about the most that it can.
std::optional<uint64_t> riff_size(std::string_view header) {
  const uint32_t size = load_unaligned<uint32_t>(header.data() + 4);
  const bool is_placeholder = size == 0 || (size & 0x7fffffff) >= 0x7fff0000 || size - 0x80000000 < 0x100;
  return is_placeholder ? std::nullopt : std::optional(size);
}

std::optional<std::pair<uint64_t, uint64_t>> find_wav_data(const MediaFile& file) {
  for (uint64_t at = 12, parts = 0; at + 8 <= file.size() && parts < kMostParts; ++parts) {
    const std::string header = text_at(file, at, 8);
    const uint64_t size = riff_size(header).value_or(0), left = file.size() - at - 8;
    // Some programs count the headers before the samples as well.
    if (size > left + std::min<uint64_t>(at + 8, 128)) refuse_cut();
    if (header.starts_with("data")) return std::pair(at + 8, size ? std::min(size, left) : left);
    at += 8 + size + size % 2;
  }
  return std::nullopt;
}

// Returns whether it has no fragments. Cameras append what is no box, so only boxes that we know must fit.
bool check_boxes(const MediaFile& file) {
  bool is_plain = true;
  for (uint64_t at = 0, parts = 0; at + 8 <= file.size(); ++parts) {
    const std::string header = text_at(file, at, 16), type = header.substr(4, 4);
    uint64_t size = big_endian(header.substr(0, 4));
    if (size == 1) size = big_endian(header.substr(8));
    is_plain &= type != "moof" && parts < kMostParts;
    if (size > file.size() - at && (type == "mdat" || type == "moov" || type == "moof")) refuse_cut();
    if (size < 8 || size > file.size() - at || parts == kMostParts) break;
    at += size;
  }
  return is_plain;
}

// An element is an identifier and a size, whose first bytes give their lengths. A size of all ones is unknown.
void check_matroska(const MediaFile& file) {
  constexpr uint64_t kSegment = 0x18538067, kCluster = 0x1f43b675;
  for (uint64_t at = 0, parts = 0; at < file.size() && parts < kMostParts; ++parts) {
    const std::string header = text_at(file, at, 16) + std::string(16, '\xff');
    const size_t id_bytes = std::countl_zero<uint8_t>(header[0]) + 1;
    const size_t size_bytes = std::countl_zero<uint8_t>(header[id_bytes]) + 1;
    if (id_bytes > 4 || size_bytes > 8) return;
    const uint64_t id = big_endian(header.substr(0, id_bytes)), unknown = (uint64_t{1} << 7 * size_bytes) - 1;
    const uint64_t size = big_endian(header.substr(id_bytes, size_bytes)) & unknown;
    at += id_bytes + size_bytes;
    if (size == unknown && (id == kSegment || id == kCluster)) continue;  // Then its members must fit.
    if (at > file.size() || size > file.size() - at) refuse_cut();
    if (id == kSegment) return;
    at += size;
  }
}

void check_last_ogg_page(const MediaFile& file) {
  constexpr uint64_t kHeaderBytes = 27, kLargestPage = kHeaderBytes + 255 + 255 * 255;
  const std::string tail = text_at(file, file.size() - std::min(file.size(), kLargestPage), kLargestPage);
  const std::string_view page = std::string_view(tail).substr(std::min(tail.size(), tail.rfind("OggS")));
  if (page.empty()) return;
  if (page.size() < kHeaderBytes) refuse_cut();
  const uint8_t segments = page[kHeaderBytes - 1];
  uint64_t size = kHeaderBytes + segments;
  for (const uint8_t bytes : page.substr(kHeaderBytes, segments)) size += bytes;
  if (size > page.size()) refuse_cut();
}

// An APE tag may be followed by an ID3v1 tag. FFmpeg would give both to the decoder.
uint64_t size_before_tags(const MediaFile& file) {
  constexpr uint64_t kId3Bytes = 128, kApeFooterBytes = 32;
  uint64_t size = file.size();
  const auto ends_with_ape = [&] {
    return size > kApeFooterBytes && text_at(file, size - kApeFooterBytes, 8) == "APETAGEX";
  };
  if (size > kId3Bytes && !ends_with_ape() && text_at(file, size - kId3Bytes, 3) == "TAG") size -= kId3Bytes;
  if (!ends_with_ape()) return size;
  const std::string footer = text_at(file, size - kApeFooterBytes, kApeFooterBytes);
  const uint64_t tag = load_unaligned<uint32_t>(footer.data() + 12) + (footer[23] & 0x80 ? kApeFooterBytes : 0);
  return tag < size ? size - tag : size;
}

}  // namespace

void refuse_cut() { throw DataError("it is cut short, or lacks a part"); }

Container::Container(const MediaFile& file) : size(file.size()) {
  if (size == 0) throw DataError("it is empty");
  const std::string start = text_at(file, 0, 12);
  if (start.size() < 12) refuse_cut();
  if (start.starts_with("RIFF") && start.ends_with("WAVE")) {
    wav_data = find_wav_data(file);
  } else if (start.starts_with("RIFF")) {
    if (riff_size(start).value_or(0) > file.size()) refuse_cut();
  } else if (start.starts_with("\x1a\x45\xdf\xa3")) {
    check_matroska(file);
  } else if (start.starts_with("OggS")) {
    check_last_ogg_page(file);
  } else if (start.substr(4, 4) == "ftyp") {
    is_plain_mp4 = check_boxes(file);
  } else {
    size = size_before_tags(file);
  }
}

}  // namespace pyloader
