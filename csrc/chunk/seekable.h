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

  uint64_t size() const { return range_.count; }
  // Where the bytes lie, if they can be read there; else in `scratch`. Throws if they reach past the end.
  std::span<const uint8_t> read(uint64_t offset, uint64_t count, Buffer& scratch) const;

 private:
  const Bytes* bytes_;
  Range range_;  // In `bytes_`. Its start is in bits for booleans.
  bool packed_;
  std::optional<OpenFile> file_;
  Buffer whole_;
};

}  // namespace pyloader
