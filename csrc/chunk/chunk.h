#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "chunk/bytes.h"
#include "chunk/layout.h"

namespace pyloader {

struct Extent {
  uint64_t offset = 0, size = 0;
};

// Where the Arrow buffers of one Layout node lie. Without a validity bitmap, every row is valid.
struct Column {
  uint64_t rows = 0;
  Extent validity, offsets, values;
  // Sliced arrays start inside a bitmap, and other writers use 32-bit offsets. Our own chunks keep the defaults.
  uint64_t validity_shift = 0, value_shift = 0, offset_bytes = 8;
  // Whether a value that starts with kLinkMark stands for the file whose path follows. Never so in our own chunks.
  bool links = false;
};

inline constexpr std::string_view kLinkMark{"\0file\0", 6};

struct Range {
  uint64_t begin = 0, count = 0;
};

// Rows in Arrow's layout. Construction proves that every buffer is as long as its rows need; offsets, which are data,
// are checked as they are read.
class Chunk {
 public:
  Chunk(std::shared_ptr<const Bytes> bytes, std::vector<Column> columns, const Layout& layout);

  const Bytes& bytes() const { return *bytes_; }
  uint64_t rows() const { return columns_.front().rows; }
  const Column& column(const Layout& node) const { return columns_[node.column]; }

  bool is_valid(const Layout& node, uint64_t row) const {
    const Column& at = column(node);
    const uint64_t bit = at.validity_shift + row;
    return at.validity.size == 0 || (bytes_->load<uint8_t>(at.validity.offset + bit / 8) >> (bit % 8) & 1);
  }

  [[gnu::always_inline]] void prefetch_range(const Layout& node, uint64_t row) const {
    const Column& at = column(node);
    for (uint64_t end : {row, row + 1}) prefetch_line(bytes_->address(at.offsets.offset + end * at.offset_bytes));
  }

  void announce_range(const Layout& node, uint64_t row) const {
    const Column& at = column(node);
    bytes_->announce(at.offsets.offset + row * at.offset_bytes, 2 * at.offset_bytes);
  }

  // The child rows, or the bytes, that belong to one row of a node with offsets.
  Range range(const Layout& node, uint64_t row) const {
    const Column& at = column(node);
    uint64_t ends[2];
    if (at.offset_bytes == 8) {
      bytes_->copy(at.offsets.offset + row * 8, sizeof ends, ends);
    } else {
      int32_t narrow[2];
      bytes_->copy(at.offsets.offset + row * 4, sizeof narrow, narrow);
      ends[0] = narrow[0], ends[1] = narrow[1];
    }
    const uint64_t limit = node.children.empty() ? at.values.size : columns_[node.column + 1].rows;
    if (ends[0] > ends[1] || ends[1] > limit) damaged("a value's offsets point outside its column");
    return {ends[0], ends[1] - ends[0]};
  }

  // Appends the bytes of one value to `target`.
  void read_value(const Layout& node, Range range, Buffer& target) const {
    const Column& at = column(node);
    bytes_->copy(at.values.offset + range.begin, range.count, target.extend(range.count));
    if (at.links) follow_link(target, target.size() - range.count);
  }

  // The same rows under a layout whose columns have these numbers here.
  std::shared_ptr<const Chunk> with_columns(const std::vector<size_t>& numbers, const Layout& layout) const;

  [[noreturn]] void damaged(const std::string& reason) const;

 private:
  void validate(const Layout& node) const;
  static void follow_link(Buffer& target, size_t start);

  std::shared_ptr<const Bytes> bytes_;
  std::vector<Column> columns_;
};

// One row of one chunk.
struct Row {
  const Chunk* chunk;
  uint64_t number;
};

}  // namespace pyloader
