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

// The node of `from` that stands where `to`, a tree of the same shape, has this column.
const Layout& counterpart(const Layout& to, const Layout& from, size_t column) {
  for (size_t i = 0; i < to.children.size() && column != to.column; ++i) {
    if (column < to.children[i].end_column()) return counterpart(to.children[i], from.children.at(i), column);
  }
  return from;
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

void Mixture::list_leaves(const Nodes& wanted, Leaves& leaves) const {
  for (const auto& [source, projection] : parts_) {
    Nodes stored = wanted;
    if (projection && projection->widens) {  // Its rows are copied whole.
      stored = {projection->from};
    } else if (projection) {
      for (Layout& node : stored) node = counterpart(projection->to, projection->from, node.column);
    }
    source->list_leaves(stored, leaves);
  }
}

void Mixture::list_needs(std::span<const uint64_t> indices, std::span<const uint64_t> variants,
                         std::vector<Need>& needs) const {
  std::vector<uint64_t> inner;
  for (size_t first = 0; first < indices.size(); first += inner.size()) {
    const size_t part = indices_.find(indices[first]);
    inner.clear();
    for (size_t slot = first; slot < indices.size(); ++slot) {
      if (indices[slot] - indices_.start(part) >= indices_.count(part)) break;
      inner.push_back(indices[slot] - indices_.start(part));
    }
    if (inner.empty()) throw std::out_of_range("sample index out of range");
    parts_[part].source->list_needs(inner, variants.subspan(first, inner.size()), needs);
  }
}

}  // namespace pyloader
