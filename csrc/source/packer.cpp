#include "source/packer.h"

#include <numeric>
#include <ranges>

#include "chunk/excerpt.h"

namespace pyloader {

Packer::Packer(std::shared_ptr<const Source> source, Options options)
    : source_(std::move(source)),
      options_(std::move(options)),
      chunks_(options_.starts.empty() ? dynamic_cast<const ChunkSource*>(source_.get()) : nullptr),
      tokens_(options_.tokens),
      stored_(tokens_, 0),
      positions_(std::min(length(), tokens_.total())) {
  if (chunks_ ? chunks_->rows().runs() != tokens_.runs()
              : options_.starts.size() != source_->size() + 1 || options_.starts.back() != tokens_.total()) {
    throw std::invalid_argument("the counts of tokens are not this source's");
  }
  std::iota(positions_.begin(), positions_.end(), 0);
}

inline Range Packer::document(const Chunk& chunk, uint64_t row) const {
  const Layout& node = options_.documents;
  return node.has_offsets() ? chunk.entry(node, row) : Range{row * node.row_elements, node.row_elements};
}

[[gnu::always_inline]] inline uint64_t Packer::add_document(const Chunk& chunk, Range range, uint64_t skip,
                                                            uint64_t most, ColumnBuilder& builder) const {
  const Layout& items = options_.documents.has_offsets() ? options_.documents.children[0] : options_.documents;
  const Layout &tokens = options_.row.children[0], &positions = options_.row.children[1];
  const uint64_t piece = std::min(range.count + options_.separator.has_value() - skip, most);
  const uint64_t own = std::min(piece, range.count - skip), size = items.dtype.size;
  if (piece == 0) return 0;
  chunk.bytes().copy(chunk.column(items).values.offset + (range.begin + skip) * size, own * size,
                     builder.extend(tokens, own * size));
  if (own < piece) builder.add_content(tokens, &*options_.separator, size);
  builder.add_content(positions, positions_.data(), piece * sizeof(int64_t));
  builder.add_rows(options_.row.children[2].children[0], &piece, 1);
  return piece;
}

void Packer::take_from_chunk(size_t number, uint64_t offset, uint64_t count, ColumnBuilder& builder,
                             Holds& holds) const {
  const Chunk& chunk = chunks_->chunk(number, holds);
  const uint64_t first = document(chunk, 0).begin, gap = options_.separator.has_value();
  const auto end_of = [&](uint64_t row) {
    const Range range = document(chunk, row);
    return range.begin + range.count - first + (row + 1) * gap;
  };
  if (end_of(chunk.rows() - 1) != tokens_.count(number))
    chunk.damaged("its tokens are not as many as the manifest says");

  uint64_t row = *std::ranges::partition_point(std::views::iota(uint64_t{0}, chunk.rows() - 1),
                                               [&](uint64_t candidate) { return end_of(candidate) <= offset; });
  for (const uint64_t end = offset + count; offset < end; ++row) {
    const Range range = document(chunk, std::min(row, chunk.rows() - 1));
    const uint64_t skip = offset - (range.begin - first + row * gap);
    if (row >= chunk.rows() || skip > range.count) chunk.damaged("its offsets are out of order");
    offset += add_document(chunk, range, skip, end - offset, builder);
  }
}

std::vector<uint64_t> Packer::documents_at(uint64_t first, uint64_t count) const {
  const Numbers& starts = options_.starts;
  std::vector<uint64_t> indices;
  for (size_t i = std::ranges::upper_bound(starts, first) - starts.begin() - 1; starts[i] < first + count; ++i) {
    if (starts[i] < starts[i + 1]) indices.push_back(i);
  }
  return indices;
}

void Packer::take_listed(uint64_t first, uint64_t count, ColumnBuilder& builder, Holds& holds) const {
  const std::vector<uint64_t> indices = documents_at(first, count);
  std::vector<Row> rows(indices.size());
  source_->locate(indices, std::vector<uint64_t>(indices.size()), rows.data(), holds);
  for (size_t i = 0, end = first + count; i < rows.size(); ++i) {
    const Chunk& chunk = *rows[i].chunk;
    const Range range = document(chunk, rows[i].number);
    const uint64_t start = options_.starts[indices[i]];
    if (start + range.count + options_.separator.has_value() != options_.starts[indices[i] + 1])
      chunk.damaged("a document is not as long as it was when it was packed");
    first += add_document(chunk, range, first - start, end - first, builder);
  }
}

template <class Visit>
void Packer::for_each_run(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Visit visit) const {
  std::shared_ptr<const Tape> shuffled;
  for (size_t i = 0; i < indices.size(); ++i) {
    if (indices[i] >= size()) throw std::out_of_range("sample index out of range");
    if (variants[i] && (i == 0 || variants[i] != variants[i - 1])) {
      shuffled = tapes_.get(variants[i], [&] { return std::make_shared<Tape>(tokens_, variants[i]); });
    }
    const Tape& tape = variants[i] ? *shuffled : stored_;
    uint64_t next = indices[i] * length();
    const uint64_t end = next + length();
    for (size_t place = tape.items.find(next); next < end; ++place) {
      const uint64_t count = std::min(end, tape.items.start(place + 1)) - next;
      if (count) visit(tape.chunks[place], next - tape.items.start(place), count, next + count == end);
      next += count;
    }
  }
}

void Packer::list_needs(std::span<const uint64_t> indices, std::span<const uint64_t> variants,
                        std::vector<Need>& needs) const {
  for_each_run(indices, variants, [&](size_t number, uint64_t offset, uint64_t count, bool) {
    if (chunks_) return chunks_->list_need(number, needs);
    const std::vector<uint64_t> documents = documents_at(tokens_.start(number) + offset, count);
    source_->list_needs(documents, std::vector<uint64_t>(documents.size()), needs);
  });
}

void Packer::locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
                    Holds& holds) const {
  ColumnBuilder builder(options_.row);
  for (size_t field : {0, 1}) builder.reserve(options_.row.children[field], indices.size());
  for_each_run(indices, variants, [&](size_t number, uint64_t offset, uint64_t count, bool ends_row) {
    Holds briefly{{}, holds.cancelled};
    chunks_ ? take_from_chunk(number, offset, count, builder, briefly)
            : take_listed(tokens_.start(number) + offset, count, builder, briefly);
    if (!ends_row) return;
    for (const Layout& field : options_.row.children) builder.end_row(field);
    builder.end_row(options_.row);
  });

  const Chunk* chunk = holds.chunks.emplace_back(to_chunk(std::move(builder), options_.row, memory_)).get();
  for (size_t i = 0; i < indices.size(); ++i) rows[i] = {chunk, i};
}

}  // namespace pyloader
