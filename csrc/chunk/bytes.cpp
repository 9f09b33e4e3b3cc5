#include "chunk/bytes.h"

#include <bit>

#include "chunk/crc32c.h"
#include "common/error.h"

namespace pyloader {

void check_bytes(const std::string& file, uint64_t offset, std::span<const uint8_t> bytes, uint32_t checksum) {
  if (crc32c(bytes.data(), bytes.size()) == checksum) return;
  throw DataError(file + " is damaged: bytes " + std::to_string(offset) + " to " +
                  std::to_string(offset + bytes.size()) + " do not match their checksum");
}

Bytes::Bytes(std::string name, Files mapped) : mapped_(std::move(mapped)), name_(std::move(name)) {}

Bytes::Bytes(std::unique_ptr<File> file, uint64_t covered, int block_bits, std::vector<uint32_t> checksums)
    : base_(reinterpret_cast<uintptr_t>(file->map())),
      addressable_(file->map() != nullptr),
      block_bits_(block_bits),
      unchecked_(checksums.size()),
      checked_((checksums.size() + 63) / 64),
      checksums_(std::move(checksums)),
      covered_(covered),
      file_(std::move(file)) {
  const auto read = [this](uint64_t offset, uint64_t size, bool) { return read_blocks(offset, size); };
  if (!addressable_) pages_ = std::make_shared<Pages>(covered, uint64_t{1} << block_bits, read);
}

Bytes::Bytes(std::string name, std::shared_ptr<const Pages> pages)
    : addressable_(false), pages_(std::move(pages)), name_(std::move(name)) {}

Bytes::Bytes(std::string name, std::vector<Stretch> stretches)
    : addressable_(false), stretches_(std::move(stretches)), name_(std::move(name)) {}

template <class Visit>
void Bytes::for_each_stretch(uint64_t offset, uint64_t size, Visit visit) const {
  auto stretch = std::ranges::upper_bound(stretches_, offset, {}, &Stretch::end);
  for (const uint64_t end = offset + size; offset < end; offset = stretch++->end) {
    const uint64_t begin = stretch == stretches_.begin() ? 0 : stretch[-1].end;
    visit(*stretch, stretch->offset + offset - begin, std::min(end, stretch->end) - offset);
  }
}

void Bytes::read(uint64_t offset, size_t size, uint8_t* target) const {
  if (pages_ && !file_) return pages_->copy(offset, size, target);
  if (pages_) return pages_->try_copy(offset, size, target) ? void() : file_->read(offset, size, target);
  for_each_stretch(offset, size, [&](const Stretch& stretch, uint64_t own, uint64_t count) {
    if (&stretch != &stretches_.back()) {
      const Stretch& next = (&stretch)[1];
      const uint64_t ahead = std::min<uint64_t>(next.end - stretch.end, kAheadBytes);
      for (uint64_t done = 0; done < ahead; done += kLineBytes) prefetch_line(next.bytes->address(next.offset + done));
    }
    stretch.bytes->copy(own, count, std::exchange(target, target + count));
  });
}

void Bytes::unpack_bits(uint64_t first_bit, uint64_t count, uint8_t* target, Buffer& scratch) const {
  if (count == 0) return;
  uint64_t bit = first_bit % 8;
  const uint64_t end = bit + count, size = (end + 7) / 8;
  scratch.truncate(0);
  uint8_t* packed = scratch.extend(size);
  copy(first_bit / 8, size, packed);
  for (; bit < end && bit % 8; ++bit) *target++ = packed[bit / 8] >> (bit % 8) & 1;
  for (; bit + 8 <= end; bit += 8, target += 8) {
    // Copy the byte into all eight lanes, keep bit i in lane i, and carry it to that lane's top.
    const uint64_t lanes = (packed[bit / 8] * 0x0101010101010101ull) & 0x8040201008040201ull;
    const uint64_t flags = ((lanes + 0x7f7f7f7f7f7f7f7full) >> 7) & 0x0101010101010101ull;
    std::memcpy(target, &flags, 8);
  }
  for (; bit < end; ++bit) *target++ = packed[bit / 8] >> (bit % 8) & 1;
}

void Bytes::announce(uint64_t offset, uint64_t size) const {
  if (!stretches_.empty()) {
    for_each_stretch(offset, size,
                     [](const Stretch& one, uint64_t own, uint64_t count) { one.bytes->announce(own, count); });
  }
  if (!file_ || size == 0) return;
  uint64_t end = offset + size;
  if (!checksums_.empty()) {
    const uint64_t first = offset >> block_bits_, last = (end - 1) >> block_bits_;
    if (!is_checked(first)) offset = first << block_bits_;
    if (!is_checked(last)) end = std::min((last + 1) << block_bits_, covered_);
  }
  file_->announce(offset, end - offset);
}

void Bytes::read_ahead(uint64_t offset, uint64_t size, Pins& pins) const {
  if (size == 0) return;
  if (pages_) return pages_->read_ahead(offset, size, pins);
  // Whole blocks, or their checks would have the kernel read far around them.
  const uint64_t block = uint64_t{1} << block_bits_, begin = offset / block * block;
  const uint64_t end = file_ ? std::min(covered_, (offset + size + block - 1) / block * block) : offset + size;
  fault_in({reinterpret_cast<const uint8_t*>(base_ + begin), end - begin});
  check(offset, size);
}

void Bytes::throw_if_lost() const {
  if (file_) file_->throw_if_lost();
  for (const auto& file : mapped_) file->throw_if_lost();
}

bool Bytes::notice_changes() const {
  if (!file_) return std::ranges::any_of(mapped_, &File::was_touched);
  if (!file_->was_touched()) return false;
  for (auto& flags : checked_) unchecked_ += std::popcount(flags.exchange(0));
  return true;
}

OwnedBytes Bytes::read_blocks(uint64_t offset, uint64_t size) const {
  const auto copy = std::make_shared<Buffer>();
  file_->read(offset, size, copy->extend(size));
  for (uint64_t done = 0; done < size && !checksums_.empty(); done += uint64_t{1} << block_bits_) {
    check_block((offset + done) >> block_bits_, copy->data() + done);
  }
  return {{copy->data(), size}, copy};
}

void Bytes::check_block(uint64_t block) const {
  const uint64_t begin = block << block_bits_;
  if (addressable_) return check_block(block, file_->map() + begin);
  read_blocks(begin, std::min(uint64_t{1} << block_bits_, covered_ - begin));
}

void Bytes::check_block(uint64_t block, const uint8_t* content) const {
  const uint64_t begin = block << block_bits_;
  check_bytes(name(), begin, {content, std::min(uint64_t{1} << block_bits_, covered_ - begin)}, checksums_[block]);
  const uint64_t bit = uint64_t{1} << (block % 64);
  if (!(checked_[block / 64].fetch_or(bit, std::memory_order_relaxed) & bit)) {
    unchecked_.fetch_sub(1, std::memory_order_relaxed);
  }
}

}  // namespace pyloader
