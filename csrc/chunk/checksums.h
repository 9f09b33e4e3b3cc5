// Checks the ranges of a file that is never read whole.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace pyloader {

// The spans of a file that each have a CRC32C: a chunk's blocks, or a tar's members.
class Checksums {
 public:
  using Span = std::pair<uint64_t, uint64_t>;  // Its begin and its end.

  // Blocks that cover the first `covered` bytes.
  Checksums(int block_bits, uint64_t covered, std::vector<uint32_t> values);
  // Spans in the order of the file.
  Checksums(std::vector<Span> spans, std::vector<uint32_t> values);

  // The range, widened to all of each span that it touches.
  Span cover(uint64_t begin, uint64_t end) const;

  // The spans that lie wholly in `bytes`, which start at `offset` of the file, and do not match.
  std::vector<Span> damaged(uint64_t offset, std::span<const uint8_t> bytes) const;

 private:
  Span span(size_t number) const;
  // The numbers of the spans that a range touches.
  std::pair<size_t, size_t> touched(uint64_t begin, uint64_t end) const;

  int block_bits_ = 0;
  uint64_t covered_ = 0;
  std::vector<Span> spans_;  // Empty for blocks.
  std::vector<uint32_t> values_;
};

// Fills `target` from a sparse file, and marks that file as used. False if the range is not all there, for any reason.
bool read_if_present(const std::string& path, uint64_t offset, std::span<uint8_t> target);

}  // namespace pyloader
