#include "chunk/column_builder.h"

namespace pyloader {

ColumnBuilder::ColumnBuilder(const Layout& layout) : layout_(layout), columns_(layout.end_column()) { reset(layout); }

void ColumnBuilder::reset(const Layout& node) {
  if (node.has_offsets()) columns_[node.column].offsets.push<uint64_t>(0);
  for (const Layout& child : node.children) reset(child);
}

void ColumnBuilder::add_null(const Layout& node) {
  if (node.has_elements()) {
    const size_t size = node.row_elements * node.dtype.size;
    std::memset(extend(node, size), 0, size);
  } else if (!node.has_offsets()) {
    for (const Layout& child : node.children) add_null(child);
  }
  end_row(node, false);
}

void ColumnBuilder::truncate(const Layout& node, uint64_t rows) {
  Buffers& column = columns_[node.column];
  column.rows = rows;
  if (node.optional) column.validity.truncate(rows);
  if (node.has_elements()) column.values.truncate(rows * node.row_elements * node.dtype.size);
  if (node.has_offsets()) {
    column.offsets.truncate(8 * (rows + 1));
    rows = load_unaligned<uint64_t>(column.offsets.data() + 8 * rows);
    if (node.children.empty()) column.values.truncate(rows);
  }
  for (const Layout& child : node.children) truncate(child, rows);
}

void ColumnBuilder::roll_back(uint64_t rows, uint64_t bytes) {
  truncate(layout_, rows);
  bits_ = 8 * bytes;
}

std::vector<ColumnBuilder::Buffers> ColumnBuilder::finish() {
  std::vector<Buffers> full = std::exchange(columns_, std::vector<Buffers>(columns_.size()));
  // The next chunk will be much like this one, and growing a buffer in steps would move its pages again and again.
  for (size_t i = 0; i < full.size(); ++i)
    columns_[i].values.reserve(full[i].values.size() + full[i].values.size() / 16);
  bits_ = 0;
  reset(layout_);
  return full;
}

}  // namespace pyloader
