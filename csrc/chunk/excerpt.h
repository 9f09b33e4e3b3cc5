// Chunks whose memory is their own.
#pragma once

#include <functional>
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

// What a copy does with links. It may keep them only while the chunk that it was made from is held.
enum class Linked { kFollow, kKeep };

// `memory` only names it in errors. `marks`, if any, say which of its columns are upright, and which hold links.
std::shared_ptr<const Chunk> to_chunk(ColumnBuilder builder, const Layout& layout, std::shared_ptr<const Bytes> memory,
                                      std::vector<Column> marks = {});

// Sets those marks for a copy of a chunk's rows.
void copy_marks(const Chunk& chunk, const Layout& from, const Layout& to, Linked linked, std::vector<Column>& marks);

// Adds copies of these rows to a builder of the layout `to`. The two layouts are one, or those of a Projection.
void copy_rows(std::span<const Row> rows, const Layout& from, const Layout& to, ColumnBuilder& builder,
               Linked linked = Linked::kFollow);

void copy_range(const Chunk& chunk, const Layout& from, const Layout& to, Range rows, ColumnBuilder& builder,
                Linked linked);
// Only adds the content of a number or an array, and ends no row.
void copy_elements(const Chunk& chunk, const Layout& from, const Layout& to, Range rows, ColumnBuilder& builder);

// A copy of some rows of one chunk, in this order, which by default lets that chunk be freed.
std::shared_ptr<const Chunk> excerpt(std::span<const Row> rows, const Layout& from, const Layout& to,
                                     Linked linked = Linked::kFollow);

// Has `copy` make a chunk of the rows that lie in each chunk, adds those to `copies`, and points the rows at them.
void replace_by_copies(std::span<Row> rows, std::vector<std::shared_ptr<const Chunk>>& copies,
                       const std::function<std::shared_ptr<const Chunk>(std::span<const Row>)>& copy);

}  // namespace pyloader
