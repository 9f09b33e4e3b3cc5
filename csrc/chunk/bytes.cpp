#include "chunk/bytes.h"

#include "chunk/crc32c.h"
#include "common/error.h"

namespace pyloader {

void check_bytes(const std::string& file, uint64_t offset, std::span<const uint8_t> bytes, uint32_t checksum) {
  if (crc32c(bytes.data(), bytes.size()) == checksum) return;
  throw DataError(file + " is damaged: bytes " + std::to_string(offset) + " to " +
                  std::to_string(offset + bytes.size()) + " do not match their checksum");
}

Bytes::Bytes(std::string name) : name_(std::move(name)) {}

Bytes::Bytes(std::unique_ptr<File> file, uint64_t covered, int block_bits, std::vector<uint32_t> checksums)
    : base_(reinterpret_cast<uintptr_t>(file->map())),
      addressable_(file->map() != nullptr),
      block_bits_(block_bits),
      unchecked_(checksums.size()),
      checked_((checksums.size() + 63) / 64),
      checksums_(std::move(checksums)),
      covered_(covered),
      file_(std::move(file)) {}

void Bytes::check_block(uint64_t block) const {
  const uint64_t begin = block << block_bits_, size = std::min(uint64_t{1} << block_bits_, covered_ - begin);
  Buffer copy;
  if (!addressable_) file_->read(begin, size, copy.extend(size));
  check_bytes(name(), begin, {addressable_ ? file_->map() + begin : copy.data(), size}, checksums_[block]);
  const uint64_t bit = uint64_t{1} << (block % 64);
  if (!(checked_[block / 64].fetch_or(bit, std::memory_order_relaxed) & bit)) {
    unchecked_.fetch_sub(1, std::memory_order_relaxed);
  }
}

}  // namespace pyloader
