#include "chunk/excerpt.h"

#include <optional>

namespace pyloader {
namespace {

// A builder gives each bit a byte.
void pack_bits(Buffer& flags) {
  for (size_t first = 0; first < flags.size(); first += 8) {
    uint8_t packed = 0;
    for (size_t bit = 0; bit < 8 && first + bit < flags.size(); ++bit) packed |= flags.data()[first + bit] << bit;
    flags.data()[first / 8] = packed;
  }
  flags.truncate((flags.size() + 7) / 8);
}

void pack_bits(std::vector<ColumnBuilder::Buffers>& columns, const Layout& node) {
  pack_bits(columns[node.column].validity);
  if (node.has_elements() && node.packed()) pack_bits(columns[node.column].values);
  for (const Layout& child : node.children) pack_bits(columns, child);
}

void copy_rows(const Chunk& chunk, const Layout& node, Range rows, ColumnBuilder& builder, Buffer& scratch) {
  const Column& at = chunk.column(node);
  if (node.has_elements()) {
    const uint64_t first = rows.begin * node.row_elements, count = rows.count * node.row_elements;
    uint8_t* const target = builder.extend(node, count * node.dtype.size);
    if (node.packed()) {
      chunk.bytes().unpack_bits(8 * at.values.offset + at.value_shift + first, count, target, scratch);
    } else {
      chunk.bytes().copy(at.values.offset + first * node.dtype.size, count * node.dtype.size, target);
    }
  } else if (!node.has_offsets()) {
    for (const Layout& child : node.children) copy_rows(chunk, child, rows, builder, scratch);
  }
  for (uint64_t row = rows.begin; row < rows.begin + rows.count; ++row) {
    if (node.has_offsets()) {
      const Range inner = chunk.range(node, row);
      if (node.children.empty()) {
        chunk.bytes().copy(at.values.offset + inner.begin, inner.count, builder.extend(node, inner.count));
      } else {
        copy_rows(chunk, node.children[0], inner, builder, scratch);
      }
    }
    builder.end_row(node, chunk.is_valid(node, row));
  }
}

Extent extent_of(const Buffer& buffer) { return {reinterpret_cast<uintptr_t>(buffer.data()), buffer.size()}; }

}  // namespace

std::shared_ptr<const Chunk> to_chunk(ColumnBuilder builder, const Layout& layout,
                                      std::shared_ptr<const Bytes> memory) {
  struct Built {
    std::vector<ColumnBuilder::Buffers> buffers;
    std::optional<Chunk> chunk;
  };
  const auto built = std::make_shared<Built>();
  built->buffers = std::move(builder).take();
  pack_bits(built->buffers, layout);
  std::vector<Column> columns;
  for (const auto& column : built->buffers) {
    columns.push_back({column.rows, extent_of(column.validity), extent_of(column.offsets), extent_of(column.values)});
  }
  return {built, &built->chunk.emplace(std::move(memory), std::move(columns), layout)};
}

std::shared_ptr<const Chunk> excerpt(const Chunk& chunk, const Layout& layout, std::span<const uint64_t> rows) {
  ColumnBuilder builder(layout);
  Buffer scratch;
  for (const uint64_t row : rows) copy_rows(chunk, layout, {row, 1}, builder, scratch);
  return to_chunk(std::move(builder), layout, std::make_shared<const Bytes>(chunk.bytes().name()));
}

}  // namespace pyloader
