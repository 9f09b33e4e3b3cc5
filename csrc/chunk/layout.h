#pragma once

#include <cstdint>
#include <vector>

#include "common/delivery.h"

namespace pyloader {

enum class Kind {
  kNull,    // Always None. No buffers.
  kNumber,  // One element of `dtype` a row.
  kArray,   // An array of `shape` a row.
  kText,    // Offsets into UTF-8 bytes.
  kBytes,   // Offsets into bytes.
  kList,    // Offsets into the rows of one child.
  kMap,     // A kList whose child is a kStruct of key and value.
  kRows,    // A kList whose child is a kArray; its rows together are one array.
  kShaped,  // An array of any shape. Children: the shape, a kList of int64; and the elements, a flat kRows.
  kStruct,  // One row of each child.
  kTuple,
};

// How a type of the schema lies in columns. Each node has one column in every chunk.
struct Layout {
  Kind kind = Kind::kNull;
  bool optional = false;
  DType dtype;
  std::vector<int64_t> shape;  // For kShaped: what a writer accepts, with -1 for any extent; empty for any rank.
  std::vector<Layout> children;
  bool upright = false;  // For images: whether they are turned as their EXIF says.

  // Set by number().
  size_t column = 0;
  uint64_t row_elements = 1;

  bool has_offsets() const { return kind >= Kind::kText && kind <= Kind::kRows; }
  bool has_elements() const { return kind == Kind::kNumber || kind == Kind::kArray; }
  // Arrow packs booleans eight to a byte.
  bool packed() const { return dtype.kind == 'b'; }

  // Numbers this subtree's columns from `first` on, parents before children. Returns the next free number.
  size_t number(size_t first = 0) {
    column = first++;
    row_elements = 1;
    for (int64_t extent : shape) row_elements *= has_elements() ? extent : 1;
    for (Layout& child : children) first = child.number(first);
    return first;
  }

  // The node that a path of child numbers leads to.
  const Layout& at(const std::vector<size_t>& path) const {
    const Layout* node = this;
    for (size_t child : path) node = &node->children.at(child);
    return *node;
  }

  size_t end_column() const { return children.empty() ? column + 1 : children.back().end_column(); }
};

}  // namespace pyloader
