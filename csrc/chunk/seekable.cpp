#include "chunk/seekable.h"

#include <string_view>

#include "common/error.h"
#include "common/text.h"
#include "order/hash.h"

namespace pyloader {

Seekable::Seekable(const Chunk& chunk, const Layout& node, Range range)
    : bytes_(&chunk.bytes()), range_(range), packed_(node.has_elements() && node.packed()) {
  const Column& at = chunk.column(node);
  if (at.spelling == Column::kPlain || at.spelling == Column::kCoded) {
    range_.begin += packed_ ? 8 * at.values.offset + at.value_shift : at.values.offset;
  } else if (const std::string path = at.links ? at.links->local_file(chunk.stored_value(node, range)) : "";
             !path.empty()) {
    range_ = {0, file_.emplace(path).size()};
  } else {
    chunk.read_value(node, range, whole_);
    bytes_ = &Bytes::memory(), range_ = {reinterpret_cast<uintptr_t>(whole_.data()), whole_.size()};
  }
}

Seekable::Seekable(std::span<const uint8_t> memory)
    : range_{reinterpret_cast<uintptr_t>(memory.data()), memory.size()} {}

Seekable::Seekable(const std::string& path) : file_(path) { range_ = {0, file_->size()}; }

std::span<const uint8_t> Seekable::read(uint64_t offset, uint64_t count, Buffer& scratch) const {
  if (offset > size() || count > size() - offset) throw DataError("it is cut short");
  if (const uint8_t* found = file_ || packed_ ? nullptr : bytes_->view(range_.begin + offset, count))
    return {found, count};
  scratch.truncate(0);
  copy(offset, count, scratch.extend(count));
  return {scratch.data(), count};
}

void Seekable::copy(uint64_t offset, uint64_t count, uint8_t* target) const {
  if (offset > size() || count > size() - offset) throw DataError("it is cut short");
  offset += range_.begin;
  if (Buffer bits; packed_) {
    bytes_->unpack_bits(offset, count, target, bits);
  } else {
    file_ ? file_->read(offset, count, target) : bytes_->copy(offset, count, target);
  }
}

// A long value in a chunk is known by its place and its ends, so that its middle need not be read.
uint64_t Seekable::fingerprint() const {
  constexpr uint64_t kEndBytes = 256 << 10;
  if (file_) return file_->stamp();
  const std::hash<std::string_view> hash;
  Buffer scratch;
  if (size() <= 4 * kEndBytes || bytes_ == &Bytes::memory()) return hash(as_text(read(0, size(), scratch)));
  uint64_t found = derive(derive(hash(bytes_->name()), range_.begin), size());
  for (const uint64_t at : {uint64_t{0}, size() - kEndBytes})
    found = derive(found, hash(as_text(read(at, kEndBytes, scratch))));
  return found;
}

}  // namespace pyloader
