#include "source/mixture.h"

#include <algorithm>
#include <map>

namespace pyloader {
namespace {

// Points the rows at chunks of the wanted layout. Only integers that must widen cost a copy.
void project(const Projection& projection, std::span<Row> rows, Holds& holds) {
  if (projection.widens) {
    return replace_by_copies(rows, holds.chunks, [&](std::span<const Row> own) {
      return excerpt(own, projection.from, projection.to, Linked::kKeep);
    });
  }
  std::map<const Chunk*, const Chunk*> projected;
  for (Row& row : rows) {
    const Chunk*& seen = projected[row.chunk];
    if (!seen) seen = holds.chunks.emplace_back(row.chunk->with_columns(projection.columns, projection.to)).get();
    row.chunk = seen;
  }
}

}  // namespace

Mixture::Mixture(std::vector<Part> parts) : parts_(std::move(parts)) {
  for (const Part& part : parts_) indices_.add(part.source->size());
}

void Mixture::locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
                     Holds& holds) const {
  std::vector<std::pair<size_t, size_t>> slots;  // A part, and a place in the batch.
  for (size_t slot = 0; slot < indices.size(); ++slot) {
    if (indices[slot] >= size()) throw std::out_of_range("sample index out of range");
    slots.emplace_back(indices_.find(indices[slot]), slot);
  }
  std::ranges::sort(slots);

  std::vector<uint64_t> inner, inner_variants;
  std::vector<Row> found;
  for (auto first = slots.begin(), last = first; first != slots.end(); first = last) {
    inner.clear(), inner_variants.clear();
    for (; last != slots.end() && last->first == first->first; ++last) {
      inner.push_back(indices[last->second] - indices_.start(first->first));
      inner_variants.push_back(variants[last->second]);
    }
    const Part& part = parts_[first->first];
    found.resize(inner.size());
    part.source->locate(inner, inner_variants, found.data(), holds);
    if (part.projection && !part.projection->changes_nothing) project(*part.projection, found, holds);
    for (size_t i = 0; i < found.size(); ++i) rows[first[i].second] = found[i];
  }
}

void Mixture::list_caches(std::vector<const ChunkCache*>& caches) const {
  for (const Part& part : parts_) part.source->list_caches(caches);
}

void Mixture::list_needs(std::span<const uint64_t> indices, std::span<const uint64_t> variants,
                         std::vector<Need>& needs) const {
  for (size_t slot = 0; slot < indices.size(); ++slot) {
    const size_t part = indices_.find(indices[slot]);
    const uint64_t inner = indices[slot] - indices_.start(part);
    parts_[part].source->list_needs({&inner, 1}, variants.subspan(slot, 1), needs);
  }
}

}  // namespace pyloader
