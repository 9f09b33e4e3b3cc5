#include "source/packed_rows.h"

#include <numeric>

#include "chunk/excerpt.h"

namespace pyloader {

Packing::Packing(std::vector<Field> fields, Layout row, uint64_t longest)
    : fields_(std::move(fields)), row_(std::move(row)) {
  positions_.resize(longest);
  std::iota(positions_.begin(), positions_.end(), 0);
  for (size_t i = 0; i < fields_.size(); ++i) {
    std::string element = std::exchange(fields_[i].pad, {});
    if (row_.children[i].packed() && !element.empty()) element[0] = element[0] ? -1 : 0;
    for (uint64_t done = 0; done < std::min(length(), kRun); ++done) fields_[i].pad += element;
  }
}

void Packing::prefetch(const Row& row) const {
  for (const Field& field : fields_) {
    if (field.documents.has_offsets()) row.chunk->prefetch_range(field.documents, row.number);
  }
}

Nodes Packing::nodes() const {
  Nodes nodes;
  for (const Field& field : fields_) nodes.push_back(field.documents);
  return nodes;
}

PackedRows::PackedRows(const Packing& packing, size_t rows, size_t documents) : packing_(packing), rows_(rows) {
  memory_->columns.resize(packing.fields_.size() + 1);
  for (Spliced& column : memory_->columns) column.stretches.reserve(documents * (1 + packing.gap()) + rows);
  memory_->lengths.reserve(documents + rows);
}

void PackedRows::put(size_t field, const Bytes& bytes, uint64_t offset, uint64_t count, bool lasts) {
  const Layout& node = packing_.row_.children[field];
  const uint64_t size = count * node.dtype.size;
  Spliced& column = memory_->columns[field];
  if (size == 0) return;
  if (lasts && !node.packed()) return column.stretches.push_back({&bytes, offset, size});
  column.copied.reserve(std::max<uint64_t>(64, rows_ * packing_.length() * node.dtype.size));  // It must never move.
  uint8_t* const copy = column.copied.extend(size);
  if (Buffer scratch; node.packed()) return bytes.unpack_bits(offset, count, copy, scratch);
  bytes.copy(offset, size, copy);
  column.stretches.push_back({&Bytes::memory(), reinterpret_cast<uintptr_t>(copy), size});
}

void PackedRows::put_constant(size_t field, const void* elements, uint64_t count) {
  const uint64_t unit = packing_.row_.children[field].packed() ? 8 : 1;
  put(field, Bytes::memory(), reinterpret_cast<uintptr_t>(elements) * unit, count, true);
}

void PackedRows::end_sequence(uint64_t count) {
  if (count > packing_.positions_.size()) throw std::invalid_argument("a sequence is longer than was declared");
  put_constant(packing_.fields_.size(), packing_.positions_.data(), count);
  if (count) memory_->lengths.push_back(count);
  filled_ += count;
}

uint64_t PackedRows::add(const Row& document, uint64_t skip, uint64_t most, bool lasts) {
  const Chunk& chunk = *document.chunk;
  const uint64_t count = packing_.document(chunk, document.number).count;
  const uint64_t piece = std::min({count + packing_.gap() - skip, most, room()}), own = std::min(piece, count - skip);
  for (size_t i = 0; i < packing_.fields_.size(); ++i) {
    const Packing::Field& field = packing_.fields_[i];
    const Range range = packing_.document(chunk, document.number, i);
    if (range.count != count) chunk.damaged("the packed columns of a sample differ in length");
    const Layout& items = field.documents.has_offsets() ? field.documents.children[0] : field.documents;
    const Column& at = chunk.column(items);
    const uint64_t first = range.begin + skip;
    put(i, chunk.bytes(),
        items.packed() ? 8 * at.values.offset + at.value_shift + first : at.values.offset + first * items.dtype.size,
        own, lasts);
    put_constant(i, field.separator.data(), piece - own);
  }
  end_sequence(piece);
  return piece;
}

void PackedRows::end_row() {
  memory_->padding.push_back(room());
  for (size_t i = 0; i < packing_.fields_.size(); ++i) {
    for (uint64_t done = 0; done < room(); done += Packing::kRun) {
      put_constant(i, packing_.fields_[i].pad.data(), std::min(room() - done, Packing::kRun));
    }
  }
  end_sequence(room());
  memory_->offsets.push_back(memory_->lengths.size());
  filled_ = 0;
}

void PackedRows::finish(Row* rows, Holds& holds) && {
  std::vector<Bytes::Stretch> all;
  all.reserve(memory_->columns.size() * (memory_->columns[0].stretches.size() + 1) + 3);
  uint64_t end = 0;
  const auto add = [&](const void* data, uint64_t size) {
    all.push_back({&Bytes::memory(), reinterpret_cast<uintptr_t>(data), end += size});
    return Extent{end - size, size};
  };
  const auto numbers = [&](const std::vector<uint64_t>& values) { return add(values.data(), 8 * values.size()); };

  std::vector<Column> columns{{rows_, {}, {}, {}}};
  for (size_t i = 0; i < memory_->columns.size(); ++i) {
    auto& [stretches, copied] = memory_->columns[i];
    const uint64_t begin = end;
    for (const auto& [bytes, offset, size] : stretches) all.push_back({bytes, offset, end += size});
    if (packing_.row_.children[i].packed()) pack_bits(copied), add(copied.data(), copied.size());
    columns.push_back({rows_, {}, {}, {begin, end - begin}});
  }
  columns.push_back({rows_, {}, numbers(memory_->offsets), {}});
  columns.push_back({memory_->lengths.size(), {}, {}, numbers(memory_->lengths)});
  if (columns.size() < packing_.row_.end_column()) columns.push_back({rows_, {}, {}, numbers(memory_->padding)});

  const Chunk* chunk = &memory_->chunk.emplace(std::make_shared<Bytes>("a packed row", std::move(all)),
                                               std::move(columns), packing_.row_);
  holds.chunks.emplace_back(std::move(memory_), chunk);
  for (size_t i = 0; i < rows_; ++i) rows[i] = {chunk, i};
}

}  // namespace pyloader
