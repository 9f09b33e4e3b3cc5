#include "chunk/seekable.h"

#include "common/error.h"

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

std::span<const uint8_t> Seekable::read(uint64_t offset, uint64_t count, Buffer& scratch) const {
  if (offset > size() || count > size() - offset) throw DataError("it is cut short");
  offset += range_.begin;
  if (const uint8_t* found = file_ || packed_ ? nullptr : bytes_->view(offset, count)) return {found, count};
  scratch.truncate(0);
  uint8_t* const target = scratch.extend(count);
  if (Buffer bits; packed_) {
    bytes_->unpack_bits(offset, count, target, bits);
  } else {
    file_ ? file_->read(offset, count, target) : bytes_->copy(offset, count, target);
  }
  return {target, count};
}

}  // namespace pyloader
