#include "chunk/checksums.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>

#include "chunk/crc32c.h"
#include "common/descriptor.h"

namespace pyloader {

Checksums::Checksums(int block_bits, uint64_t covered, std::vector<uint32_t> values)
    : block_bits_(block_bits), covered_(covered), values_(std::move(values)) {}

Checksums::Checksums(std::vector<Span> spans, std::vector<uint32_t> values)
    : spans_(std::move(spans)), values_(std::move(values)) {
  if (spans_.size() != values_.size() || !std::ranges::is_sorted(spans_, {}, &Span::first) ||
      !std::ranges::is_sorted(spans_, {}, &Span::second) ||
      std::ranges::any_of(spans_, [](const Span& one) { return one.first > one.second; })) {
    throw std::invalid_argument("the spans are out of order");
  }
}

Checksums::Span Checksums::span(size_t number) const {
  if (!spans_.empty()) return spans_[number];
  return {uint64_t{number} << block_bits_, std::min(covered_, (uint64_t{number} + 1) << block_bits_)};
}

std::pair<size_t, size_t> Checksums::touched(uint64_t begin, uint64_t end) const {
  if (begin >= end) return {};
  if (spans_.empty()) return {begin >> block_bits_, std::min<uint64_t>(values_.size(), ((end - 1) >> block_bits_) + 1)};
  return {std::ranges::upper_bound(spans_, begin, {}, &Span::second) - spans_.begin(),
          std::ranges::lower_bound(spans_, end, {}, &Span::first) - spans_.begin()};
}

Checksums::Span Checksums::cover(uint64_t begin, uint64_t end) const {
  const auto [first, last] = touched(begin, end);
  if (first >= last) return {begin, end};
  return {std::min(begin, span(first).first), std::max(end, span(last - 1).second)};
}

std::vector<Checksums::Span> Checksums::damaged(uint64_t offset, std::span<const uint8_t> bytes) const {
  std::vector<Span> found;
  for (auto [number, last] = touched(offset, offset + bytes.size()); number < last; ++number) {
    const auto [begin, end] = span(number);
    if (begin < offset || end - offset > bytes.size()) continue;
    if (crc32c(bytes.data() + (begin - offset), end - begin) != values_[number]) found.emplace_back(begin, end);
  }
  return found;
}

bool read_if_present(const std::string& path, uint64_t offset, std::span<uint8_t> target) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file) return false;
  auto at = static_cast<off_t>(offset);
  if (const off_t hole = lseek(file.get(), at, SEEK_HOLE); hole >= 0 && hole - offset < target.size()) return false;
  posix_fadvise(file.get(), 0, 0, POSIX_FADV_RANDOM);
  while (!target.empty()) {
    const ssize_t got = pread(file.get(), target.data(), target.size(), at);
    if (got <= 0) return false;
    target = target.subspan(got), at += got;
  }
  futimens(file.get(), nullptr);
  return true;
}

}  // namespace pyloader
