#include "source/grouped_fields.h"

#include <algorithm>
#include <numeric>

#include "chunk/excerpt.h"
#include "common/error.h"

namespace pyloader {

// Consecutive rows of one chunk.
struct Stretch {
  const Chunk* chunk;
  Range rows;
};

// Groups of rows, end to end.
struct Stretches {
  std::vector<Stretch> all;
  std::vector<size_t> starts{0};

  void add(std::span<const Row> rows) {
    for (size_t first = 0, count; first < rows.size(); first += count) {
      const auto [chunk, number] = rows[first];
      const std::span<const Row> rest = rows.subspan(first);
      for (count = 1; count < rest.size() && rest[count].chunk == chunk && rest[count].number == number + count;)
        ++count;
      all.push_back({chunk, {number, count}});
    }
  }
  void end_group() { starts.push_back(all.size()); }
  std::span<const Stretch> of(size_t first, size_t end) const {
    return std::span(all).first(starts[end]).subspan(starts[first]);
  }
};

namespace {

using Field = GroupedFields::Field;

void append_indices(std::span<const Range> runs, std::vector<uint64_t>& indices) {
  for (const Range& run : runs) {
    indices.resize(indices.size() + run.count);
    std::iota(indices.end() - run.count, indices.end(), run.begin);
  }
}

std::vector<Row> rows_at(const Source& source, std::span<const uint64_t> indices, Holds& holds) {
  std::vector<Row> rows(indices.size());
  source.locate(indices, std::vector<uint64_t>(indices.size()), rows.data(), holds);
  return rows;
}

// Each run of indices becomes a group. Most are found by their two ends alone.
Stretches locate_runs(const Source& source, std::span<const Range> runs, Holds& holds) {
  std::vector<uint64_t> indices;
  for (const Range& run : runs.first(source.keeps_order() ? runs.size() : 0)) {
    indices.insert(indices.end(), {run.begin, run.begin + run.count - 1});
  }
  const std::vector<Row> ends = rows_at(source, indices, holds);
  const auto is_one_stretch = [&](size_t i) {
    return !ends.empty() && ends[2 * i].chunk == ends[2 * i + 1].chunk &&
           ends[2 * i].number + runs[i].count - 1 == ends[2 * i + 1].number;
  };
  indices.clear();
  for (size_t i = 0; i < runs.size(); ++i) append_indices(runs.subspan(i, !is_one_stretch(i)), indices);
  const std::vector<Row> others = rows_at(source, indices, holds);
  Stretches found;
  for (size_t i = 0, taken = 0; i < runs.size(); ++i, found.end_group()) {
    if (is_one_stretch(i)) {
      found.all.push_back({ends[2 * i].chunk, {ends[2 * i].number, runs[i].count}});
    } else {
      found.add(std::span(others).subspan(std::exchange(taken, taken + runs[i].count), runs[i].count));
    }
  }
  return found;
}

[[gnu::always_inline]] inline void prefetch(const Stretch& stretch, const Layout& node) {
  constexpr uint64_t kMostBytes = 4096;
  if (!node.has_elements() || node.packed()) return;
  const uint64_t each = node.row_elements * node.dtype.size, size = std::min(kMostBytes, stretch.rows.count * each);
  const uint64_t offset = stretch.chunk->column(node).values.offset + stretch.rows.begin * each;
  for (uint64_t done = 0; done < size; done += kLineBytes) prefetch_line(stretch.chunk->bytes().address(offset + done));
}

// Whether `key` gives the same for the columns of a node in all these chunks.
template <class Key>
bool agree(std::span<const Stretch> stretches, const Layout& node, Key key) {
  const auto differ = [&](const Stretch& a, const Stretch& b) {
    return key(a.chunk->column(node)) != key(b.chunk->column(node));
  };
  if (node.kind == Kind::kText || node.kind == Kind::kBytes) {
    return std::ranges::adjacent_find(stretches, differ) == stretches.end();
  }
  return std::ranges::all_of(node.children, [&](const Layout& child) { return agree(stretches, child, key); });
}

void add_stretch(const Field& field, const Stretch& stretch, ColumnBuilder& builder, Linked linked) {
  const auto& [chunk, rows] = stretch;
  const Layout &from = field.from, &to = field.to;
  if (field.kind == Field::Kind::kOwn) return copy_range(*chunk, from, to, rows, builder, linked);
  if (field.kind == Field::Kind::kStacked) return copy_elements(*chunk, from, to, rows, builder);
  const Layout& items = to.children[0];
  const bool joins = field.kind == Field::Kind::kJoined;
  if (!joins && (items.optional || !from.optional)) return copy_range(*chunk, from, items, rows, builder, linked);
  for (uint64_t row = rows.begin; row < rows.begin + rows.count; ++row) {
    if (from.optional && !chunk->is_valid(from, row)) continue;
    copy_range(*chunk, joins ? from.children[0] : from, items, joins ? chunk->range(from, row) : Range{row, 1}, builder,
               linked);
  }
}

// Those that lie above the fields, and so have no rows yet.
void end_structs(const Layout& node, uint64_t rows, ColumnBuilder& builder) {
  if ((node.kind != Kind::kStruct && node.kind != Kind::kTuple) || node.optional) return;
  builder.end_rows(node, rows);
  for (const Layout& child : node.children) end_structs(child, rows, builder);
}

}  // namespace

struct GroupedFields::Located {
  std::span<const uint64_t> indices;
  Stretches own;
  std::vector<Stretches> groups;
};

std::shared_ptr<const Chunk> GroupedFields::build(const Located& located, size_t first, size_t end) const {
  ColumnBuilder builder(layout_);
  std::vector<Column> marks(layout_.end_column());
  for (const Field& field : fields_) {
    if (field.to.has_elements()) builder.reserve(field.to, end - first);
    if (field.kind == Field::Kind::kPadding) {
      for (size_t row = first; row < end; ++row) {
        groups_[field.groups]->mark_padding(located.indices[row], builder.extend(field.to, field.to.row_elements));
      }
      builder.end_rows(field.to, end - first);
      continue;
    }
    const bool is_own = field.kind == Field::Kind::kOwn;
    const Stretches& stretches = is_own ? located.own : located.groups[field.groups];
    const std::span<const Stretch> all = stretches.of(first, end);
    const auto links_of = [](const Column& at) { return std::pair(at.spelling == Column::kLinks, at.links.get()); };
    const Linked linked = agree(all, field.from, links_of) ? Linked::kKeep : Linked::kFollow;
    const bool turns_alike = agree(all, field.from, [](const Column& at) { return at.upright; });
    if ((linked == Linked::kFollow || !turns_alike) && end - first > 1) return nullptr;
    try {
      if (!turns_alike) throw DataError("it joins images of datasets that differ in whether they follow EXIF");
      for (size_t row = first; row < end; ++row) {
        for (size_t i = stretches.starts[row]; i < stretches.starts[row + 1]; ++i) {
          if (i + 1 < stretches.all.size()) prefetch(stretches.all[i + 1], field.from);
          add_stretch(field, stretches.all[i], builder, linked);
        }
        if (!is_own) builder.end_row(field.to);
      }
    } catch (const DataError& error) {
      throw RowError("field " + field.name + ": " + error.what());
    }
    const Layout& copied = field.kind == Field::Kind::kListed ? field.to.children[0] : field.to;
    if (!all.empty()) copy_marks(*all[0].chunk, field.from, copied, linked, marks);
  }
  end_structs(layout_, end - first, builder);
  const std::string& name = located.own.of(first, end)[0].chunk->bytes().name();
  return to_chunk(std::move(builder), layout_, std::make_shared<const Bytes>(name), std::move(marks));
}

void GroupedFields::locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
                           Holds& holds) const {
  if (indices.empty()) return;
  Located located{indices, {}, {}};
  own_->locate(indices, variants, rows, holds);
  for (size_t row = 0; row < indices.size(); ++row) located.own.add({&rows[row], 1}), located.own.end_group();
  std::vector<Range> runs;
  for (const auto& groups : groups_) {
    std::vector<size_t>& starts = located.groups.emplace_back().starts;
    starts = {runs.size()};
    for (const uint64_t index : indices) groups->list(index, runs), starts.push_back(runs.size());
  }
  const Stretches found = locate_runs(*members_, runs, holds);
  for (Stretches& stretches : located.groups) {
    stretches.all = found.all;
    for (size_t& start : stretches.starts) start = found.starts[start];
  }
  for (size_t first = 0, count = indices.size(); first < indices.size(); first += count) {
    std::shared_ptr<const Chunk> made = build(located, first, first + count);
    if (!made) made = build(located, first, first + (count = 1));
    for (size_t i = 0; i < count; ++i) rows[first + i] = {made.get(), i};
    holds.chunks.push_back(std::move(made));
  }
}

// Locating a row reads all its fields.
void GroupedFields::list_leaves(const Nodes&, Leaves& leaves) const {
  Nodes own, gathered;
  for (const Field& field : fields_) {
    if (field.kind != Field::Kind::kPadding) (field.kind == Field::Kind::kOwn ? own : gathered).push_back(field.from);
  }
  own_->list_leaves(own, leaves);
  members_->list_leaves(gathered, leaves);
}

void GroupedFields::list_needs(std::span<const uint64_t> indices, std::span<const uint64_t> variants,
                               std::vector<Need>& needs) const {
  own_->list_needs(indices, variants, needs);
  std::vector<Range> runs, merged;
  for (const auto& groups : groups_) {
    for (const uint64_t index : indices) groups->list(index, runs);
  }
  std::ranges::sort(runs, {}, &Range::begin);
  for (const Range& run : runs) {
    if (merged.empty() || run.begin > merged.back().begin + merged.back().count) merged.push_back(run);
    merged.back().count = std::max(merged.back().count, run.begin + run.count - merged.back().begin);
  }
  std::vector<uint64_t> members;
  append_indices(merged, members);
  members_->list_needs(members, std::vector<uint64_t>(members.size()), needs);
}

}  // namespace pyloader
