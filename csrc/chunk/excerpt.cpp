#include "chunk/excerpt.h"

#include <algorithm>
#include <map>
#include <optional>

#include "chunk/cast.h"

namespace pyloader {
namespace {

void pack_columns(std::vector<ColumnBuilder::Buffers>& columns, const Layout& node) {
  pack_bits(columns[node.column].validity);
  if (node.has_elements() && node.packed()) pack_bits(columns[node.column].values);
  for (const Layout& child : node.children) pack_columns(columns, child);
}

class Copier {
 public:
  Copier(ColumnBuilder& builder, Linked linked) : builder_(builder), linked_(linked) {}

  // What lies under a null is left behind: other programs may keep anything there.
  void copy(const Chunk& chunk, const Layout& from, const Layout& to, Range rows) {
    const uint64_t end = rows.begin + rows.count;
    for (uint64_t first = rows.begin, last; first < end; first = last + 1) {
      last = to.optional ? first : end;
      while (last < end && chunk.is_valid(from, last)) ++last;
      if (first < last) copy_valid(chunk, from, to, {first, last - first});
      if (last < end) builder_.add_null(to);
    }
  }

 private:
  void copy_valid(const Chunk& chunk, const Layout& from, const Layout& to, Range rows) {
    if (!to.has_offsets()) {
      if (to.has_elements()) copy_elements(chunk, from, to, rows, builder_);
      for (size_t i = 0; i < to.children.size(); ++i) copy(chunk, from.children[i], to.children[i], rows);
      return builder_.end_rows(to, rows.count);
    }
    for (uint64_t row = rows.begin; row < rows.begin + rows.count; ++row) {
      const Range inner = chunk.range(from, row);
      if (linked_ == Linked::kKeep && chunk.column(from).spelling == Column::kLinks) {
        chunk.bytes().copy(chunk.column(from).values.offset + inner.begin, inner.count,
                           builder_.extend(to, inner.count));
      } else if (to.children.empty()) {
        const std::span<const uint8_t> value = chunk.value(from, inner, scratch_);
        builder_.add_content(to, value.data(), value.size());
      } else {
        copy(chunk, from.children[0], to.children[0], inner);
      }
      builder_.end_row(to);
    }
  }

  ColumnBuilder& builder_;
  Linked linked_;
  Buffer scratch_;
};

void list_nodes(const Layout& node, std::vector<const Layout*>& nodes) {
  nodes.push_back(&node);
  for (const Layout& child : node.children) list_nodes(child, nodes);
}

// Returns whether any dtype differs.
bool point_at(Layout& node, const std::vector<const Layout*>& stored, const std::vector<size_t>& numbers) {
  const Layout& own = *stored.at(node.column = numbers.at(node.column));
  bool differs = node.has_elements() && std::exchange(node.dtype, own.dtype).code != own.dtype.code;
  for (Layout& child : node.children) differs |= point_at(child, stored, numbers);
  return differs;
}

Extent extent_of(const Buffer& buffer) { return {reinterpret_cast<uintptr_t>(buffer.data()), buffer.size()}; }

}  // namespace

void pack_bits(Buffer& flags) {
  for (size_t first = 0; first < flags.size(); first += 8) {
    uint8_t packed = 0;
    for (size_t bit = 0; bit < 8 && first + bit < flags.size(); ++bit) packed |= !!flags.data()[first + bit] << bit;
    flags.data()[first / 8] = packed;
  }
  flags.truncate((flags.size() + 7) / 8);
}

std::shared_ptr<const Chunk> to_chunk(ColumnBuilder builder, const Layout& layout, std::shared_ptr<const Bytes> memory,
                                      std::vector<Column> marks) {
  struct Built {
    std::vector<ColumnBuilder::Buffers> buffers;
    std::optional<Chunk> chunk;
  };
  const auto built = std::make_shared<Built>();
  built->buffers = std::move(builder).take();
  pack_columns(built->buffers, layout);
  std::vector<Column> columns = std::move(marks);
  columns.resize(built->buffers.size());
  for (size_t i = 0; i < columns.size(); ++i) {
    const auto& [rows, validity, offsets, values] = built->buffers[i];
    columns[i].rows = rows, columns[i].validity = extent_of(validity);
    columns[i].offsets = extent_of(offsets), columns[i].values = extent_of(values);
  }
  return {built, &built->chunk.emplace(std::move(memory), std::move(columns), layout)};
}

void copy_marks(const Chunk& chunk, const Layout& from, const Layout& to, Linked linked, std::vector<Column>& marks) {
  const Column& own = chunk.column(from);
  marks[to.column].upright = own.upright;
  if (linked == Linked::kKeep && own.spelling == Column::kLinks) marks[to.column].link(own.links);
  for (size_t i = 0; i < to.children.size(); ++i) copy_marks(chunk, from.children[i], to.children[i], linked, marks);
}

Projection::Projection(Layout wanted, const Layout& stored, std::vector<size_t> numbers)
    : to(std::move(wanted)), from(to), columns(std::move(numbers)) {
  std::vector<const Layout*> nodes;
  list_nodes(stored, nodes);
  widens = point_at(from, nodes, columns);
  changes_nothing = !widens && columns.size() == nodes.size() && std::ranges::is_sorted(columns);
}

void copy_elements(const Chunk& chunk, const Layout& from, const Layout& to, Range rows, ColumnBuilder& builder) {
  const Column& at = chunk.column(from);
  const uint64_t first = rows.begin * from.row_elements, count = rows.count * from.row_elements, size = from.dtype.size;
  uint8_t* const target = builder.extend(to, count * to.dtype.size);
  if (Buffer scratch; to.packed()) {
    chunk.bytes().unpack_bits(8 * at.values.offset + at.value_shift + first, count, target, scratch);
  } else if (from.dtype.code == to.dtype.code) {
    chunk.bytes().copy(at.values.offset + first * size, count * size, target);
  } else {
    find_cast(from.dtype, to.dtype)(chunk.value(from, {first * size, count * size}, scratch).data(), target, count);
  }
}

void copy_range(const Chunk& chunk, const Layout& from, const Layout& to, Range rows, ColumnBuilder& builder,
                Linked linked) {
  Copier(builder, linked).copy(chunk, from, to, rows);
}

void copy_rows(std::span<const Row> rows, const Layout& from, const Layout& to, ColumnBuilder& builder, Linked linked) {
  Copier copier(builder, linked);
  for (size_t first = 0, count; first < rows.size(); first += count) {
    const auto [chunk, number] = rows[first];
    const auto follows = [&](const Row& row) {
      return row.chunk == rows[first].chunk && row.number == rows[first].number + count;
    };
    for (count = 1; first + count < rows.size() && follows(rows[first + count]);) ++count;
    copier.copy(*chunk, from, to, {number, count});
  }
}

std::shared_ptr<const Chunk> excerpt(std::span<const Row> rows, const Layout& from, const Layout& to, Linked linked) {
  const Chunk& chunk = *rows.front().chunk;
  ColumnBuilder builder(to);
  copy_rows(rows, from, to, builder, linked);
  std::vector<Column> marks(to.end_column());
  copy_marks(chunk, from, to, linked, marks);
  return to_chunk(std::move(builder), to, std::make_shared<const Bytes>(chunk.bytes().name()), std::move(marks));
}

void replace_by_copies(std::span<Row> rows, std::vector<std::shared_ptr<const Chunk>>& copies,
                       const std::function<std::shared_ptr<const Chunk>(std::span<const Row>)>& copy) {
  std::map<const Chunk*, std::vector<Row*>> by_chunk;
  for (Row& row : rows) by_chunk[row.chunk].push_back(&row);
  for (const auto& [chunk, its_rows] : by_chunk) {
    std::vector<Row> originals;
    for (const Row* row : its_rows) originals.push_back(*row);
    const Chunk* made = copies.emplace_back(copy(originals)).get();
    for (size_t i = 0; i < its_rows.size(); ++i) *its_rows[i] = {made, i};
  }
}

}  // namespace pyloader
