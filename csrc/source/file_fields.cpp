#include "source/file_fields.h"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "chunk/excerpt.h"
#include "chunk/file_values.h"
#include "chunk/url.h"
#include "common/error.h"

namespace pyloader {
namespace {

bool holds_links(const Layout& node) { return node.kind == Kind::kText || node.kind == Kind::kBytes; }

void normalize(std::string& path) {
  if (drop_credentials(path)) return;
  std::ranges::replace(path, '\\', '/');
  if (path.find("./") == path.npos && path.find("//") == path.npos) return;
  path = std::filesystem::path(path).lexically_normal();
}

// Adds the rows of one field.
class Filler {
 public:
  Filler(const PathTemplate& paths, const Layout& stored, ColumnBuilder& builder, const Holds& holds)
      : paths_(paths), stored_(stored), builder_(builder), holds_(holds) {}

  void add_row(const Row& row, const Layout& node) {
    if (node.kind != Kind::kList) return add_file(row, 0, node);
    for (const PathTemplate::Part& part : paths_.parts) {
      const Layout* column = find(row, part);
      if (!column) return builder_.add_null(node);
      if (column->kind == Kind::kList) items_ = row.chunk->range(*column, row.number);
    }
    for (uint64_t item = 0; item < items_.count; ++item) add_file(row, items_.begin + item, node.children[0]);
    builder_.end_row(node);
  }

 private:
  static bool is_null(const Chunk& chunk, const Layout& node, uint64_t row) {
    return node.kind == Kind::kNull || (node.optional && !chunk.is_valid(node, row));
  }

  // Null if the row has no value there.
  const Layout* find(const Row& row, const PathTemplate::Part& part) const {
    const Layout* node = &stored_;
    for (const size_t child : part.column) {
      node = &node->children.at(child);
      if (is_null(*row.chunk, *node, row.number)) return nullptr;
    }
    return node;
  }

  void append_number(const Chunk& chunk, const Layout& node, uint64_t row, size_t digits) {
    uint64_t bits = 0;
    chunk.bytes().copy(chunk.column(node).values.offset + row * node.dtype.size, node.dtype.size, &bits);
    if (node.dtype.kind == 'f') {
      const double value = node.dtype.size == 4 ? load_unaligned<float>(&bits) : load_unaligned<double>(&bits);
      link_ += std::to_string(std::abs(value) < 1e12 ? std::llround(value * 1e6) : INT64_MAX);
      return;
    }
    const int unused = 64 - 8 * node.dtype.size;
    std::string text =
        node.dtype.kind == 'u' ? std::to_string(bits) : std::to_string(static_cast<int64_t>(bits << unused) >> unused);
    if (text.size() < digits) text.insert(text[0] == '-', digits - text.size(), '0');
    link_ += text;
  }

  // An image folder's image stands for its path. Any other link, as to a caption, stands for what it leads to.
  std::string text_of(const Chunk& chunk, const Layout& node, Range range) {
    const std::string stored = chunk.stored_value(node, range);
    if (!chunk.column(node).links) return stored;
    if (node.kind == Kind::kBytes && stored.starts_with(Links::kFile)) return stored.substr(1);
    const std::span<const uint8_t> value = chunk.value(node, range, file_);
    return {value.begin(), value.end()};
  }

  // Sets `link_`. False if a value is null, or is empty as a missing cell of a CSV file is.
  bool fill(const Row& row, uint64_t item) {
    const Chunk& chunk = *row.chunk;
    link_.assign(paths_.links ? 1 : 0, Links::kFile);
    for (const PathTemplate::Part& part : paths_.parts) {
      link_ += part.before;
      const Layout* node = find(row, part);
      if (!node) return false;
      uint64_t number = row.number;
      if (node->kind == Kind::kList) {
        node = &node->children[0], number = item;
        if (is_null(chunk, *node, number)) return false;
      }
      if (node->kind == Kind::kNumber) {
        append_number(chunk, *node, number, part.digits);
        continue;
      }
      const std::string text = text_of(chunk, *node, chunk.range(*node, number));
      if (text.empty()) return false;
      link_ += text;
    }
    link_ += paths_.end;
    if (paths_.normalizes) normalize(link_);
    return true;
  }

  void add_file(const Row& row, uint64_t item, const Layout& node) {
    if (!fill(row, item)) {
      if (!node.optional) throw DataError("it names no file, which it did when the dataset was opened");
      return builder_.add_null(node);
    }
    if (holds_links(node)) {
      builder_.add_content(node, link_.data(), link_.size());
      return builder_.end_row(node);
    }
    holds_.check();
    file_.truncate(0);
    file_.append(link_.data(), link_.size());
    paths_.links->follow(0, file_, /*is_text=*/node.kind == Kind::kNumber);
    try {
      add_file_value({reinterpret_cast<const char*>(file_.data()), file_.size()}, node, builder_);
    } catch (const DataError& error) {
      throw DataError(paths_.links->file_of(link_) + " cannot be read: " + error.what());
    }
  }

  const PathTemplate& paths_;
  const Layout& stored_;
  ColumnBuilder& builder_;
  const Holds& holds_;
  Range items_;
  std::string link_;
  Buffer file_;
};

}  // namespace

std::shared_ptr<const Chunk> FileFields::extended(std::span<const Row> rows, const Holds& holds) const {
  const Chunk& chunk = *rows.front().chunk;
  ColumnBuilder builder(layout_);
  std::vector<Column> marks(layout_.end_column());
  for (size_t number = 0; number < fields_.size(); ++number) {
    const Layout& node = layout_.children.at(number);
    if (const size_t* stored = std::get_if<size_t>(&fields_[number])) {
      copy_rows(rows, stored_.children.at(*stored), node, builder, Linked::kKeep);
      copy_marks(chunk, stored_.children[*stored], node, Linked::kKeep, marks);
      continue;
    }
    const PathTemplate& paths = std::get<PathTemplate>(fields_[number]);
    Filler filler(paths, stored_, builder, holds);
    try {
      for (const Row& row : rows) filler.add_row(row, node);
    } catch (const DataError& error) {
      throw RowError("field " + paths.field + ": " + error.what());
    }
    const Layout& file = node.kind == Kind::kList ? node.children[0] : node;
    if (paths.links && holds_links(file)) marks[file.column].link(paths.links);
  }
  builder.end_rows(layout_, rows.size());
  return to_chunk(std::move(builder), layout_, std::make_shared<const Bytes>(chunk.bytes().name()), std::move(marks));
}

// Locating a row reads all the stored fields that it shows, and those of its templates.
void FileFields::list_leaves(const Nodes&, Leaves& leaves) const {
  Nodes stored;
  for (const Field& field : fields_) {
    if (const size_t* number = std::get_if<size_t>(&field)) {
      stored.push_back(stored_.children.at(*number));
      continue;
    }
    for (const PathTemplate::Part& part : std::get<PathTemplate>(field).parts) {
      stored.push_back(stored_.at({part.column.begin(), part.column.begin() + !part.column.empty()}));
    }
  }
  source_->list_leaves(stored, leaves);
}

void FileFields::locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
                        Holds& holds) const {
  source_->locate(indices, variants, rows, holds);
  replace_by_copies({rows, indices.size()}, holds.chunks,
                    [&](std::span<const Row> own) { return extended(own, holds); });
}

}  // namespace pyloader
