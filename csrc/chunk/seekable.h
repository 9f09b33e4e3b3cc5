#pragma once

#include <optional>
#include <span>

#include "chunk/chunk.h"
#include "chunk/file.h"

namespace pyloader {

// A value of which only the parts that are asked for are read. That holds for one in a chunk or in a local file. Any
// other is read whole first, since its checksum or its download covers all of it.
class Seekable {
 public:
  // `range` counts bytes. Booleans count as a byte each.
  Seekable(const Chunk& chunk, const Layout& node, Range range);
  explicit Seekable(std::span<const uint8_t> memory);
  explicit Seekable(const std::string& path);

  uint64_t size() const { return range_.count; }
  // Where the bytes lie, if they can be read there; else in `scratch`. Throws if they reach past the end.
  std::span<const uint8_t> read(uint64_t offset, uint64_t count, Buffer& scratch) const;
  void copy(uint64_t offset, uint64_t count, uint8_t* target) const;
  // Tells it from other values, and from what it was before a change.
  uint64_t fingerprint() const;

 private:
  const Bytes* bytes_ = &Bytes::memory();
  Range range_;  // In `bytes_`. Its start is in bits for booleans.
  bool packed_ = false;
  std::optional<OpenFile> file_;
  Buffer whole_;
};

}  // namespace pyloader
