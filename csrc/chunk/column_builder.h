#pragma once

#include <cstdint>
#include <vector>

#include "chunk/layout.h"
#include "common/buffer.h"

namespace pyloader {

// Grows the columns of a Layout, row by row. The buffers are Arrow's, except that bitmaps take a byte for each bit.
class ColumnBuilder {
 public:
  struct Buffers {
    uint64_t rows = 0;
    Buffer validity, offsets, values;
  };

  // The layout must outlive the builder.
  explicit ColumnBuilder(const Layout& layout);

  uint64_t rows() const { return columns_[0].rows; }

  // About what the rows will take in a file.
  uint64_t bytes() const { return bits_ / 8; }

  // A row is written as its content, if any, or its children's rows, followed by end_row().
  void add_content(const Layout& node, const void* data, size_t size) {
    if (size) std::memcpy(extend(node, size), data, size);
  }

  // Adds content for the caller to fill.
  uint8_t* extend(const Layout& node, size_t size) {
    bits_ += node.packed() ? size : 8 * size;
    return columns_[node.column].values.extend(size);
  }

  void reserve(const Layout& node, uint64_t rows) {
    columns_[node.column].values.reserve(rows * node.row_elements * node.dtype.size);
  }

  void end_row(const Layout& node, bool valid = true) {
    Buffers& column = columns_[node.column];
    if (node.optional) column.validity.push<uint8_t>(valid);
    if (node.has_offsets()) {
      column.offsets.push<uint64_t>(node.children.empty() ? column.values.size() : columns_[node.column + 1].rows);
      bits_ += 64;
    }
    ++column.rows;
  }

  // Many valid rows of a node with no offsets.
  void end_rows(const Layout& node, uint64_t rows) {
    Buffers& column = columns_[node.column];
    if (node.optional) std::memset(column.validity.extend(rows), 1, rows);
    column.rows += rows;
  }

  // Many valid rows of a kNumber or kArray node.
  void add_rows(const Layout& node, const void* data, uint64_t rows) {
    add_content(node, data, rows * node.row_elements * node.dtype.size);
    end_rows(node, rows);
  }

  void add_null(const Layout& node);

  // Drops everything added since rows() and bytes() had these values, half-written rows too.
  void roll_back(uint64_t rows, uint64_t bytes);

  // Takes the columns, and starts again empty.
  std::vector<Buffers> finish();
  std::vector<Buffers> take() && { return std::move(columns_); }

 private:
  void reset(const Layout& node);
  void truncate(const Layout& node, uint64_t rows);

  const Layout& layout_;
  std::vector<Buffers> columns_;
  uint64_t bits_ = 0;
};

}  // namespace pyloader
