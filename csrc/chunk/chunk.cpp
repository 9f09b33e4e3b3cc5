#include "chunk/chunk.h"

#include "chunk/datetimes.h"
#include "common/error.h"

namespace pyloader {
namespace {

using Wide = unsigned __int128;

constexpr uint64_t kMostRows = uint64_t{1} << 56;

bool holds(const Extent& extent, Wide bits) { return Wide{extent.size} * 8 >= bits; }

}  // namespace

Chunk::Chunk(std::shared_ptr<const Bytes> bytes, std::vector<Column> columns, const Layout& layout)
    : bytes_(std::move(bytes)), columns_(std::move(columns)) {
  if (columns_.size() != layout.end_column()) damaged("its columns do not match the schema");
  adopt(layout);
  for (Column& at : columns_) {
    if (at.spelling == Column::kCoded && at.entries() <= at.rows && !at.memo) at.memo = std::make_shared<Memo>();
  }
}

// Checks the node's columns, and notes in them what the layout says.
void Chunk::adopt(const Layout& node) {
  Column& at = columns_[node.column];
  at.upright |= node.upright;
  bool sound = at.rows < kMostRows && (at.validity.size == 0 || holds(at.validity, Wide{at.validity_shift} + at.rows));
  if (at.has_codes()) {
    sound &= holds(at.codes, Wide{at.rows} * at.code_bytes * 8);
  } else if (node.has_offsets() && at.rows > 0) {
    sound &=
        (at.offset_bytes == 4 || at.offset_bytes == 8) && holds(at.offsets, Wide{at.rows + 1} * at.offset_bytes * 8);
  }
  if (node.has_elements()) {
    const Wide elements = Wide{at.rows} * node.row_elements;
    sound &=
        elements == 0 || holds(at.values, node.packed() ? elements + at.value_shift : elements * node.dtype.size * 8);
  }
  for (const Layout& child : node.children) {
    sound &= node.has_offsets() || column(child).rows >= at.rows;
    adopt(child);
  }
  if (!sound) damaged("a column is shorter than its rows need");
}

std::shared_ptr<const Chunk> Chunk::with_columns(const std::vector<size_t>& numbers, const Layout& layout) const {
  std::vector<Column> columns;
  for (size_t number : numbers) columns.push_back(columns_.at(number));
  return std::make_shared<Chunk>(bytes_, std::move(columns), layout);
}

Range Chunk::coded_range(const Layout& node, uint64_t row) const {
  const Column& at = column(node);
  if (at.has_ticks()) return {row, 0};
  const uint64_t number = code(at, row);
  if (number >= at.entries()) damaged("a value's code is not in its dictionary");
  return entry(node, number);
}

std::string Chunk::stored_value(const Layout& node, Range range) const {
  std::string value(range.count, 0);
  bytes_->copy(column(node).values.offset + range.begin, range.count, value.data());
  return value;
}

std::string Chunk::linked_file(const Layout& node, Range range) const {
  const Column& at = column(node);
  if (at.spelling != Column::kLinks) return "";
  if (at.links) return at.links->file_of(stored_value(node, range));
  const bool is_link =
      stored_value(node, {range.begin, std::min<uint64_t>(range.count, kLinkMark.size())}) == kLinkMark;
  return is_link ? stored_value(node, range).substr(kLinkMark.size()) : "";
}

void Chunk::spell(const Layout& node, Range range, Buffer& target) const {
  const Column& at = column(node);
  if (at.has_ticks()) return format_datetime(ticks(at, range.begin), at.tick_nanos, at.spelling, target);
  const size_t start = target.size() - range.count;
  if (at.links) return at.links->follow(start, target, node.kind == Kind::kText);
  const std::string_view value(reinterpret_cast<const char*>(target.data()) + start, range.count);
  if (at.spelling != Column::kLinks || !value.starts_with(kLinkMark)) return;
  const std::string path(value.substr(kLinkMark.size()));
  target.truncate(start);
  read_whole_file(path, target);
}

void Chunk::read_offsets_ahead(const Layout& node, Range rows, Pins& pins) const {
  const Column& at = column(node);
  if (node.has_offsets())
    bytes_->read_ahead(at.offsets.offset + rows.begin * at.offset_bytes, (rows.count + 1) * at.offset_bytes, pins);
}

void Chunk::read_ahead(const Layout& node, Range rows, Pins& pins) const {
  if (rows.count == 0) return;
  const Column& at = column(node);
  const auto read = [&](const Extent& extent, uint64_t shift, uint64_t bits) {
    const uint64_t begin = (shift + rows.begin * bits) / 8, end = (shift + (rows.begin + rows.count) * bits + 7) / 8;
    if (extent.size) bytes_->read_ahead(extent.offset + begin, end - begin, pins);
  };
  read(at.validity, at.validity_shift, 1);
  if (at.has_codes()) return read(at.codes, 0, 8 * at.code_bytes);
  if (node.has_elements()) {
    return node.packed() ? read(at.values, at.value_shift, node.row_elements)
                         : read(at.values, 0, 8 * node.row_elements * node.dtype.size);
  }
  Range inner = rows;
  if (node.has_offsets()) {
    read_offsets_ahead(node, rows, pins);
    const Range first = entry(node, rows.begin), last = entry(node, rows.begin + rows.count - 1);
    if (last.begin < first.begin) damaged("its offsets are out of order");
    inner = {first.begin, last.begin + last.count - first.begin};
    if (node.children.empty()) bytes_->read_ahead(at.values.offset + inner.begin, inner.count, pins);
  }
  for (const Layout& child : node.children) read_ahead(child, inner, pins);
  if (!at.links || at.links->archives.empty()) return;
  std::vector<std::string> links;
  for (uint64_t row = rows.begin; row < rows.begin + rows.count; ++row)
    links.push_back(stored_value(node, entry(node, row)));
  at.links->read_ahead(links, pins);
}

void Chunk::damaged(const std::string& reason) const { throw DataError(bytes_->name() + " is damaged: " + reason); }

}  // namespace pyloader
