// Chunks whose memory is their own.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "chunk/chunk.h"
#include "chunk/column_builder.h"

namespace pyloader {

// How rows that are stored in one layout are seen in another: some of their columns, in any order, with wider integers.
struct Projection {
  // `numbers` has the stored column for each wanted one.
  Projection(Layout wanted, const Layout& stored, std::vector<size_t> numbers);

  Layout to;
  Layout from;  // The same tree, with the stored columns' numbers and dtypes.
  std::vector<size_t> columns;
  bool widens = false, changes_nothing = false;
};

// From a byte for each bit, as a builder has them.
void pack_bits(Buffer& flags);

// `memory` only names it in errors.
std::shared_ptr<const Chunk> to_chunk(ColumnBuilder builder, const Layout& layout, std::shared_ptr<const Bytes> memory);

// Adds copies of these rows to a builder of the layout `to`. The two layouts are one, or those of a Projection.
void copy_rows(std::span<const Row> rows, const Layout& from, const Layout& to, ColumnBuilder& builder);

// A copy of some rows of one chunk, in this order, which lets that chunk be freed.
std::shared_ptr<const Chunk> excerpt(std::span<const Row> rows, const Layout& from, const Layout& to);

}  // namespace pyloader
