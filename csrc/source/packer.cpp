#include "source/packer.h"

#include <ranges>

namespace pyloader {
namespace {

constexpr uint64_t kFewOffsets = 1 << 14;
constexpr const char* kChanged = "a document is not as long as it was when it was packed";

}  // namespace

Packer::Packer(std::shared_ptr<const Source> source, Packing packing, const std::vector<uint64_t>& tokens,
               Numbers starts)
    : source_(std::move(source)),
      packing_(std::move(packing)),
      starts_(std::move(starts)),
      chunks_(starts_.empty() ? dynamic_cast<const ChunkSource*>(source_.get()) : nullptr),
      tokens_(tokens),
      stored_(tokens_, 0) {
  if (chunks_ ? chunks_->rows().runs() != tokens_.runs()
              : starts_.size() != source_->size() + 1 || starts_.back() != tokens_.total()) {
    throw std::invalid_argument("the counts of tokens are not this source's");
  }
}

uint64_t Packer::tokens_before(const Chunk& chunk, uint64_t row) const {
  const Range range = packing_.document(chunk, std::min(row, chunk.rows() - 1));
  const uint64_t begin = range.begin + (row < chunk.rows() ? 0 : range.count);
  return begin - packing_.document(chunk, 0).begin + row * packing_.gap();
}

uint64_t Packer::row_holding(const Chunk& chunk, uint64_t token, Pins* ahead) const {
  const uint64_t first = packing_.document(chunk, 0).begin;
  return *std::ranges::partition_point(std::views::iota(uint64_t{0}, chunk.rows() - 1), [&](uint64_t row) {
    if (ahead) chunk.read_offsets_ahead(packing_.first_node(), {row, 1}, *ahead);
    const Range range = packing_.document(chunk, row);
    return range.begin + range.count - first + (row + 1) * packing_.gap() <= token;
  });
}

double Packer::token_bytes() const {
  double bytes = 0;
  for (const Layout& node : packing_.nodes()) bytes += (node.has_offsets() ? node.children[0] : node).dtype.size;
  return bytes;
}

void Packer::read_ahead(const Chunk& chunk, Range tokens, Pins& pins) const {
  const Nodes nodes = packing_.nodes();
  // A search waits for storage at each of its steps, so a few offsets are better read at once.
  chunk.read_offsets_ahead(nodes[0], {0, chunk.rows() <= kFewOffsets ? chunk.rows() : 1}, pins);
  chunk.read_offsets_ahead(nodes[0], {chunk.rows() - 1, 1}, pins);
  const uint64_t last = tokens.begin + tokens.count - 1;
  const uint64_t rows[] = {row_holding(chunk, tokens.begin, &pins), row_holding(chunk, last, &pins)};
  const uint64_t skips[] = {tokens.begin - tokens_before(chunk, rows[0]), last + 1 - tokens_before(chunk, rows[1])};
  for (size_t field = 0; field < nodes.size(); ++field) {
    const Layout& node = nodes[field];
    if (!node.has_offsets()) {
      chunk.read_ahead(node, {rows[0], rows[1] + 1 - rows[0]}, pins);
      continue;
    }
    chunk.read_offsets_ahead(node, {rows[0], rows[1] + 1 - rows[0]}, pins);
    uint64_t edges[2];
    for (const int side : {0, 1}) {
      const Range document = packing_.document(chunk, rows[side], field);
      edges[side] = document.begin + std::min(skips[side], document.count);
    }
    if (edges[0] < edges[1]) chunk.read_ahead(node.children[0], {edges[0], edges[1] - edges[0]}, pins);
  }
}

void Packer::take_from_chunk(size_t number, uint64_t offset, uint64_t count, PackedRows& packed, Holds& holds) const {
  const Chunk& chunk = chunks_->chunk(number, holds);
  const uint64_t first = packing_.document(chunk, 0).begin, gap = packing_.gap();
  if (tokens_before(chunk, chunk.rows()) != tokens_.count(number)) {
    chunk.damaged("its tokens are not as many as the manifest says");
  }
  for (uint64_t row = row_holding(chunk, offset), end = offset + count; offset < end; ++row) {
    const Range range = packing_.document(chunk, std::min(row, chunk.rows() - 1));
    const uint64_t skip = offset - (range.begin - first + row * gap);
    if (row >= chunk.rows() || skip > range.count) chunk.damaged("its offsets are out of order");
    offset += packed.add({&chunk, row}, skip, end - offset, holds.chunks.empty());
  }
}

std::vector<uint64_t> Packer::documents_at(uint64_t first, uint64_t count) const {
  std::vector<uint64_t> indices;
  for (size_t i = std::ranges::upper_bound(starts_, first) - starts_.begin() - 1; starts_[i] < first + count; ++i) {
    if (starts_[i] < starts_[i + 1]) indices.push_back(i);
  }
  return indices;
}

void Packer::take_listed(uint64_t first, uint64_t count, PackedRows& packed, Holds& holds) const {
  const std::vector<uint64_t> indices = documents_at(first, count);
  std::vector<Row> rows(indices.size());
  source_->locate(indices, std::vector<uint64_t>(indices.size()), rows.data(), holds);
  for (size_t i = 0, end = first + count; i < rows.size(); ++i) {
    const Chunk& chunk = *rows[i].chunk;
    const Range range = packing_.document(chunk, rows[i].number);
    const uint64_t start = starts_[indices[i]];
    if (start + range.count + packing_.gap() != starts_[indices[i] + 1]) chunk.damaged(kChanged);
    first += packed.add(rows[i], first - start, end - first, holds.chunks.empty());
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
    if (chunks_) return chunks_->list_need({chunks_, number, {offset, count}, this}, needs);
    const std::vector<uint64_t> documents = documents_at(tokens_.start(number) + offset, count);
    source_->list_needs(documents, std::vector<uint64_t>(documents.size()), needs);
  });
}

void Packer::locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
                    Holds& holds) const {
  PackedRows packed(packing_, indices.size(), indices.size());
  for_each_run(indices, variants, [&](size_t number, uint64_t offset, uint64_t count, bool ends_row) {
    Holds briefly{{}, holds.cancelled};  // A batch may reach into more chunks than fit in memory.
    chunks_ ? take_from_chunk(number, offset, count, packed, briefly)
            : take_listed(tokens_.start(number) + offset, count, packed, briefly);
    if (ends_row) packed.end_row();
  });
  std::move(packed).finish(rows, holds);
}

WholePacker::WholePacker(std::shared_ptr<const Source> source, Packing packing, Numbers documents, Numbers starts,
                         bool truncates)
    : source_(std::move(source)),
      packing_(std::move(packing)),
      documents_(std::move(documents)),
      starts_(std::move(starts)),
      truncates_(truncates) {
  if (starts_.empty() || starts_.back() != documents_.size()) throw std::invalid_argument("the rows lack documents");
}

std::vector<uint64_t> WholePacker::documents_of(std::span<const uint64_t> indices) const {
  std::vector<uint64_t> found;
  found.reserve(indices.size() * (documents_.size() / std::max<uint64_t>(size(), 1) + 2));
  for (uint64_t index : indices) {
    if (index >= size()) throw std::out_of_range("sample index out of range");
    found.insert(found.end(), documents_.begin() + starts_[index], documents_.begin() + starts_[index + 1]);
  }
  return found;
}

void WholePacker::list_needs(std::span<const uint64_t> indices, std::span<const uint64_t>,
                             std::vector<Need>& needs) const {
  const std::vector<uint64_t> documents = documents_of(indices);
  source_->list_needs(documents, std::vector<uint64_t>(documents.size()), needs);
}

void WholePacker::locate(std::span<const uint64_t> indices, std::span<const uint64_t>, Row* rows, Holds& holds) const {
  const std::vector<uint64_t> documents = documents_of(indices);
  std::vector<Row> found(documents.size());
  source_->locate(documents, std::vector<uint64_t>(documents.size()), found.data(), holds);
  for (const Row& row : found) packing_.prefetch(row);

  PackedRows packed(packing_, indices.size(), documents.size());
  for (size_t next = 0; uint64_t index : indices) {
    const uint64_t count = starts_[index + 1] - starts_[index];
    for (const Row& row : std::span(found).subspan(std::exchange(next, next + count), count)) {
      const uint64_t whole = packing_.document(*row.chunk, row.number).count + packing_.gap();
      if (packed.add(row, 0, whole, true) < whole && !(truncates_ && count == 1)) row.chunk->damaged(kChanged);
    }
    packed.end_row();
  }
  std::move(packed).finish(rows, holds);
}

}  // namespace pyloader
