#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "chunk/bytes.h"
#include "chunk/layout.h"
#include "chunk/links.h"

namespace pyloader {

struct Extent {
  uint64_t offset = 0, size = 0;
};

// What the first Lookup to come has found for each value of a dictionary.
struct Memo {
  std::once_flag made;
  uint64_t lookup = 0;  // Its fingerprint.
  std::vector<int64_t> positions;
};

// Where the Arrow buffers of one Layout node lie. Without a validity bitmap, every row is valid.
struct Column {
  uint64_t rows = 0;
  Extent validity, offsets, values;
  // Sliced arrays start inside a bitmap, and other writers use 32-bit offsets. Our own chunks keep the defaults.
  uint64_t validity_shift = 0, value_shift = 0, offset_bytes = 8;
  // How other programs' text and bytes may be stored. Our own chunks are plain.
  enum Spelling : uint64_t {
    kPlain,
    kLinks,  // A value that starts with kLinkMark stands for the file whose path follows. Or see `links`.
    kCoded,  // A row's code is the number of its value among the offsets.
    // With these there are no offsets or values: a row's code counts ticks. It reads as its built-in codec's bytes.
    kTimestamp,
    kUtcTimestamp,
    kDate,
    kTime,
    kDuration,
  } spelling = kPlain;
  Extent codes = {};
  uint64_t code_bytes = 0, tick_nanos = 0;
  std::shared_ptr<Memo> memo = {};          // For a dictionary that is no longer than its column.
  std::shared_ptr<const Links> links = {};  // Set if all its values are links.
  bool upright = false;  // Its own layout's. It stays set when a mixture sees the column under another.

  void link(std::shared_ptr<const Links> to) { spelling = kLinks, links = std::move(to); }
  bool has_codes() const { return spelling >= kCoded; }
  bool has_ticks() const { return spelling > kCoded; }
  uint64_t entries() const { return std::max<uint64_t>(offsets.size >> (offset_bytes == 8 ? 3 : 2), 1) - 1; }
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
    if (at.has_codes()) return prefetch_line(bytes_->address(at.codes.offset + row * at.code_bytes));
    for (uint64_t end : {row, row + 1}) prefetch_line(bytes_->address(at.offsets.offset + end * at.offset_bytes));
  }

  void announce_range(const Layout& node, uint64_t row) const {
    const Column& at = column(node);
    bytes_->announce(at.offsets.offset + row * at.offset_bytes, 2 * at.offset_bytes);
  }

  // The child rows, or the bytes, that belong to one row of a node with offsets.
  [[gnu::always_inline]] Range range(const Layout& node, uint64_t row) const {
    if (column(node).has_codes()) [[unlikely]]
      return coded_range(node, row);
    return entry(node, row);
  }

  // The same by the number of an entry among the offsets, which is the row's unless that has a code.
  [[gnu::always_inline]] Range entry(const Layout& node, uint64_t row) const {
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
    if (at.spelling != Column::kPlain) [[unlikely]]
      spell(node, range, target);
  }

  // One value of text or bytes. A link is not followed.
  std::string stored_value(const Layout& node, Range range) const;
  // The file that a value is read from, as errors name it. Empty unless the value is a link to one.
  std::string linked_file(const Layout& node, Range range) const;

  // The bytes of one value: where they lie if they can be read there, else in `scratch`.
  std::span<const uint8_t> value(const Layout& node, Range range, Buffer& scratch) const {
    const Column& at = column(node);
    const bool as_stored = at.spelling == Column::kPlain || at.spelling == Column::kCoded;
    if (const uint8_t* found = as_stored ? bytes_->view(at.values.offset + range.begin, range.count) : nullptr) {
      return {found, range.count};
    }
    scratch.truncate(0);
    read_value(node, range, scratch);
    return {scratch.data(), scratch.size()};
  }

  uint64_t code(const Column& at, uint64_t row) const {
    const uint64_t offset = at.codes.offset + row * at.code_bytes;
    return at.code_bytes == 4   ? bytes_->load<uint32_t>(offset)
           : at.code_bytes == 8 ? bytes_->load<uint64_t>(offset)
           : at.code_bytes == 1 ? bytes_->load<uint8_t>(offset)
                                : bytes_->load<uint16_t>(offset);
  }

  int64_t ticks(const Column& at, uint64_t row) const {
    return at.code_bytes == 4 ? static_cast<int32_t>(code(at, row)) : static_cast<int64_t>(code(at, row));
  }

  // Brings some rows of a node into memory, with their items, and with the members of archives that they link to.
  void read_ahead(const Layout& node, Range rows, Pins& pins) const;
  // The same for its offsets alone, if it has any.
  void read_offsets_ahead(const Layout& node, Range rows, Pins& pins) const;

  // Before it is shared.
  void link(const std::shared_ptr<const Links>& links) {
    for (size_t number : links->columns) columns_.at(number).link(links);
  }

  // The same rows under a layout whose columns have these numbers here.
  std::shared_ptr<const Chunk> with_columns(const std::vector<size_t>& numbers, const Layout& layout) const;

  [[noreturn]] void damaged(const std::string& reason) const;

 private:
  void adopt(const Layout& node);
  Range coded_range(const Layout& node, uint64_t row) const;
  // Turns what read_value() has appended into the value.
  void spell(const Layout& node, Range range, Buffer& target) const;

  std::shared_ptr<const Bytes> bytes_;
  std::vector<Column> columns_;
};

// One row of one chunk.
struct Row {
  const Chunk* chunk;
  uint64_t number;
};

}  // namespace pyloader
