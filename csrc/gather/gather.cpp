#include "gather/gather.h"

#include <algorithm>

#include "chunk/excerpt.h"
#include "chunk/files_read.h"
#include "common/clock.h"
#include "common/error.h"
#include "gather/fillers.h"

namespace pyloader {
namespace {

constexpr uint64_t kMostDimensions = 64;

bool leaps(uint64_t index, uint64_t next) { return next != index + 1; }

void record_number(const Chunk& chunk, const Layout& node, uint64_t row, Buffer& tape) {
  const Column& column = chunk.column(node);
  if (node.packed()) {
    const uint64_t bit = column.value_shift + row;
    tape.push<uint8_t>(chunk.bytes().load<uint8_t>(column.values.offset + bit / 8) >> (bit % 8) & 1);
  } else {
    chunk.bytes().copy(column.values.offset + row * node.dtype.size, node.dtype.size, tape.extend(node.dtype.size));
  }
}

}  // namespace

Batch Gatherer::gather(const BatchIndices& batch_rows, Batch batch) {
  const Cancellation cancellation(cancelled_);
  mask_.assign(batch_rows.real, 1);
  mask_.resize(batch_rows.indices.size(), 0);
  batch.skipped.clear();
  for (std::optional<Fillers> fillers;;) {
    try {
      FilesRead::while_unchanged([&] { attempt(fillers ? fillers->batch_rows : batch_rows, batch); });
      if (fillers) batch.skipped = std::move(fillers->skipped);
      return batch;
    } catch (const BadRow& error) {
      if (!plan_.max_skipped) error.is_sound ? throw StepError(error.message) : throw DataError(error.message);
      if (!fillers) fillers.emplace(batch_rows, source_.size(), *plan_.max_skipped);
      fillers->replace(error.row, error.message);
      mask_ = fillers->mask;
    }
  }
}

void Gatherer::locate(const BatchIndices& batch_rows, Holds& holds) {
  const std::unique_ptr<Stage> stage = delivery_.begin_stage("pyloader::locate");
  rows_.resize(batch_rows.indices.size());
  try {
    source_.locate(batch_rows.indices, batch_rows.variants, rows_.data(), holds);
  } catch (const DataError& of_batch) {
    const bool finds_row = plan_.max_skipped || dynamic_cast<const RowError*>(&of_batch);
    for (size_t row = 0; finds_row && row < rows_.size(); ++row) {
      try {
        source_.locate({&batch_rows.indices[row], 1}, {&batch_rows.variants[row], 1}, &rows_[row], holds);
      } catch (const DataError& error) {
        const char* const mark = dynamic_cast<const RowError*>(&error) ? ", " : ": ";  // That one names its field.
        throw BadRow{row, "sample " + std::to_string(batch_rows.indices[row]) + mark + error.what()};
      }
    }
    throw;
  }
}

void Gatherer::attempt(const BatchIndices& batch_rows, Batch& batch) {
  const int64_t start = now_ns();
  // Rows in their stored order are better left to the kernel, which reads on past the batch.
  announcing_ = storage_.busy() && std::ranges::adjacent_find(batch_rows.indices, leaps) != batch_rows.indices.end();
  batch.indices = batch_rows.indices;
  keys_ = batch_rows.keys;
  batch.tape.truncate(0);
  batch.tape.reserve(last_tape_size_ + last_tape_size_ / 8);
  Holds holds{{}, cancelled_};
  locate(batch_rows, holds);
  notes_.assign(plan_.draws ? rows_.size() : 0, {});
  if (plan_.measures && row_sharing_.works_ahead()) wait_for_room_to_decode(holds);
  copies_.clear();
  undecoded_.clear();
  decoded_buffers_ = 0;
  try {
    for (place_.field = 0; place_.field < plan_.fields.size(); ++place_.field) {
      list_field(plan_.fields[place_.field], batch_rows, holds, batch);
    }
    if (announcing_) copies_.announce();
    const std::span<const TensorSpec> tensors = copies_.finish();
    row_sharing_.wait_for_room(delivery_.room_for(tensors, batch.tape.size()));
    batch.batch_buffers = delivery_.open(tensors, std::move(batch.batch_buffers));
    copies_.run(*batch.batch_buffers, row_sharing_, place_);
    for (const auto& undecoded : undecoded_) {
      const Field& field = plan_.fields[place_.field = undecoded.first];
      with_decoded_rows(field,
                        [&](Keys keys) { decode_into(field, keys, holds, *batch.batch_buffers, undecoded.second); });
    }
  } catch (const DataError& error) {
    const std::string& name = plan_.fields[place_.field].name;
    throw BadRow{place_.row,
                 "sample " + std::to_string(batch_rows.indices[place_.row]) + (name.empty() ? "" : ", field " + name) +
                     ": " + error.what(),
                 dynamic_cast<const StepError*>(&error) != nullptr};
  }
  for (const Field& field : plan_.fields) {
    if (field.decoder && field.decoder->wants_review()) review(field, holds);
  }
  last_tape_size_ = batch.tape.size();
  storage_.after_batch(now_ns() - start);
}

void Gatherer::list_field(const Field& field, const BatchIndices& batch_rows, Holds& holds, Batch& batch) {
  if (field.cleaning) return list_cleaned(field, holds, batch);
  if (field.decoder) return with_decoded_rows(field, [&](Keys keys) { list_decoded(field, keys, holds, batch); });
  const int64_t count = std::ssize(rows_);
  switch (field.form) {
    case Form::kDense:
      return list_dense(field);
    case Form::kRagged:
      return list_ragged(field, field.layout);
    case Form::kPadded:
      return list_padded(field, field.layout);
    case Form::kDecoded:
      throw std::invalid_argument("the field has no decoder");
    case Form::kObjects:
      return list_objects(field, batch.tape);
    case Form::kIndex:
      return copies_.add_tensor(plan_.offset_dtype, batch_rows.indices.data(), {count}, field.on_host);
    case Form::kSource:
      numbers_.clear();
      for (const uint64_t index : batch_rows.indices) numbers_.push_back(field.sources.find(index));
      return copies_.add_tensor(plan_.offset_dtype, numbers_.data(), {count}, field.on_host);
    case Form::kOffsets:
      find_lists(field, field.layout);
      numbers_.assign(1, 0);
      for (const Range& range : ranges_) numbers_.push_back(numbers_.back() + range.count);
      return list_offsets(field);
    case Form::kKeys:
      return copies_.add_tensor(plan_.offset_dtype, batch_rows.keys.data(), {std::ssize(batch_rows.keys)},
                                field.on_host);
    case Form::kMask:
      return copies_.add_tensor(plan_.mask_dtype, mask_.data(), {count}, field.on_host);
  }
}

void Gatherer::end_tensor(const Layout& elements, std::span<const int64_t> outer) {
  const Field& field = plan_.fields[place_.field];
  copies_.end_tensor(elements.dtype, outer, elements.shape, field.on_host, place_.field, &field.conversion);
}

void Gatherer::list_dense(const Field& field) {
  const auto count = static_cast<int64_t>(rows_.size());
  for (int64_t i = 0; i < count; ++i) copies_.add(*rows_[i].chunk, field.layout, {rows_[i].number, 1}, i);
  end_tensor(field.layout, {&count, 1});
}

// In passes over the batch, so that the cache misses of different rows overlap.
void Gatherer::find_ranges(const Layout& node) {
  for (const Row& row : rows_) {
    announcing_ ? row.chunk->announce_range(node, row.number) : row.chunk->prefetch_range(node, row.number);
  }
  ranges_.resize(rows_.size());
  for (size_t i = 0; i < rows_.size(); ++i) {
    place_.row = i;
    ranges_[i] = rows_[i].chunk->range(node, rows_[i].number);
  }
}

Range Gatherer::sliced(const Layout& node, Range items) {
  const Field& field = plan_.fields[place_.field];
  const Layout& own = field.entries ? field.entries->of : field.layout;
  return field.slicing && &node == &own ? field.slicing->of_list(items, keys_[place_.row], &notes_[place_.row]) : items;
}

void Gatherer::find_lists(const Field& field, const Layout& node) {
  find_ranges(node);
  for (uint32_t& row = place_.row = 0; (field.slicing || node.optional) && row < rows_.size(); ++row) {
    const bool is_valid = !node.optional || rows_[row].chunk->is_valid(node, rows_[row].number);
    ranges_[row] = sliced(node, is_valid ? ranges_[row] : Range{});
  }
}

// As find_ranges, for text or bytes, whose content is then on its way too.
void Gatherer::find_values(const Layout& node) {
  find_ranges(node);
  for (size_t i = 0; i < rows_.size(); ++i) {
    const Bytes& bytes = rows_[i].chunk->bytes();
    const uint64_t offset = rows_[i].chunk->column(node).values.offset + ranges_[i].begin;
    announcing_ ? bytes.announce(offset, ranges_[i].count) : bytes.prefetch(offset, ranges_[i].count);
  }
}

void Gatherer::list_ragged(const Field& field, const Layout& node) {
  const Layout& items = node.children[0];
  find_lists(field, node);
  numbers_.assign(1, 0);
  for (size_t i = 0; i < rows_.size(); ++i) {
    copies_.add(*rows_[i].chunk, items, ranges_[i], i);
    numbers_.push_back(numbers_.back() + ranges_[i].count);
  }
  end_tensor(items, {&numbers_.back(), 1});
  list_offsets(field);
}

void Gatherer::list_offsets(const Field& field) {
  copies_.add_tensor(plan_.offset_dtype, numbers_.data(), {std::ssize(numbers_)}, field.on_host);
  if (delivery_.to_device()) copies_.add_tensor(plan_.offset_dtype, numbers_.data(), {std::ssize(numbers_)}, true);
}

// Cleaned lists go into a chunk of their own, from which they are gathered as any others.
void Gatherer::list_cleaned(const Field& field, Holds& holds, Batch& batch) {
  const Cleaning& cleaning = *field.cleaning;
  const bool is_list = field.layout.has_offsets() && !field.layout.children.empty();
  const Layout& stored = is_list ? field.layout.children[0] : field.layout;
  std::vector<Row> items;
  numbers_.assign(1, 0);
  for (place_.row = 0; is_list && place_.row < rows_.size(); ++place_.row) {
    const auto [chunk, number] = rows_[place_.row];
    const bool valid = !field.layout.optional || chunk->is_valid(field.layout, number);
    if (!valid && !cleaning.fill) throw StepError("it is null. Add a FillNull");
    const Range range = sliced(field.layout, valid ? chunk->range(field.layout, number) : Range{});
    for (uint64_t i = 0; i < range.count; ++i) items.push_back({chunk, range.begin + i});
    numbers_.push_back(items.size());
  }

  batch.decoded.resize(std::max(batch.decoded.size(), ++decoded_buffers_));
  Buffer& values = batch.decoded[decoded_buffers_ - 1];
  values.truncate(0);
  size_t next = 0;
  try {
    cleaning.run(stored, is_list ? items : rows_, values, valid_, next);
  } catch (const DataError&) {
    place_.row = is_list ? std::ranges::upper_bound(numbers_, static_cast<int64_t>(next)) - numbers_.begin() - 1 : next;
    throw;
  }
  if (field.form == Form::kDense) {
    std::vector<int64_t> outer{std::ssize(rows_)};
    if (is_list) outer.push_back(numbers_[1]);  // They all have that length.
    numbers_ = outer;
    numbers_.insert(numbers_.end(), stored.shape.begin(), stored.shape.end());
    copies_.add_lasting_tensor(cleaning.dtype, values, numbers_, field.on_host);
    if (field.mask_on_host) copies_.add_tensor(plan_.mask_dtype, valid_.data(), outer, *field.mask_on_host);
    return;
  }

  const Layout elements{Kind::kArray, false, cleaning.dtype, stored.shape, {}};
  Layout made = is_list ? Layout{Kind::kRows, false, {}, {}, {elements}} : elements;
  made.number();
  const Layout& made_items = is_list ? made.children[0] : made;
  ColumnBuilder builder(made);
  builder.add_content(made_items, values.data(), values.size());
  for (size_t row = 0; row < rows_.size(); ++row) {
    if (is_list) builder.end_rows(made_items, numbers_[row + 1] - numbers_[row]);
    builder.end_row(made);
  }
  holds.chunks.push_back(to_chunk(std::move(builder), made, std::make_shared<Bytes>("a cleaned column")));
  items.clear();
  for (size_t row = 0; row < rows_.size(); ++row) items.push_back({holds.chunks.back().get(), row});
  rows_.swap(items);
  field.form == Form::kRagged ? list_ragged(field, made) : list_padded(field, made);
  rows_.swap(items);
}

void Gatherer::record_string(const Chunk& chunk, const Layout& node, Range range, Buffer& tape) const {
  tape.push(range.count);
  const size_t start = tape.size();
  chunk.read_value(node, range, tape);
  uint64_t size = tape.size() - start;  // A link's file has another.
  if (chunk.column(node).spelling == Column::kLinks && node.kind == Kind::kBytes) [[unlikely]] {
    const std::string file = chunk.linked_file(node, range);
    const std::string fault = plan_.fault_of ? plan_.fault_of(node, {tape.data() + start, size}) : "";
    if (!fault.empty()) throw DataError(fault + (file.empty() ? "" : " (in " + file + ")"));
    tape.push<uint64_t>(file.size());
    tape.append(file.data(), file.size());
    size |= kNamedBit;
  }
  if (chunk.column(node).upright && !node.upright) size |= kUprightBit;
  std::memcpy(tape.data() + start - sizeof size, &size, sizeof size);
}

void Gatherer::list_strings(const Layout& node, Buffer& tape) {
  find_values(node);
  for (size_t i = 0; i < rows_.size(); ++i) {
    place_.row = i;
    record_string(*rows_[i].chunk, node, ranges_[i], tape);
  }
}

void Gatherer::list_objects(const Field& field, Buffer& tape) {
  const Layout& node = field.layout;
  if (!node.optional && (node.kind == Kind::kText || node.kind == Kind::kBytes)) return list_strings(node, tape);
  for (size_t i = 0; i < rows_.size(); ++i) {
    place_.row = i;
    record(*rows_[i].chunk, node, rows_[i].number, tape);
  }
}

void Gatherer::record(const Chunk& chunk, const Layout& node, uint64_t row, Buffer& tape) {
  if (node.optional) {
    const bool valid = chunk.is_valid(node, row);
    tape.push<uint8_t>(valid);
    if (!valid) return;
  }
  switch (node.kind) {
    case Kind::kNull:
      return;
    case Kind::kNumber:
      return record_number(chunk, node, row, tape);
    case Kind::kText:
    case Kind::kBytes:
      return record_string(chunk, node, chunk.range(node, row), tape);
    case Kind::kList:
    case Kind::kMap: {
      const Range range = sliced(node, chunk.range(node, row));
      tape.push(range.count);
      for (uint64_t i = 0; i < range.count; ++i) record(chunk, node.children[0], range.begin + i, tape);
      return;
    }
    case Kind::kStruct:
    case Kind::kTuple:
      for (const Layout& child : node.children) record(chunk, child, row, tape);
      return;
    case Kind::kArray:
      copies_.add(chunk, node, {row, 1}, place_.row);
      return end_tensor(node, {});
    case Kind::kRows: {
      const Range range = sliced(node, chunk.range(node, row));
      const auto count = static_cast<int64_t>(range.count);
      copies_.add(chunk, node.children[0], range, place_.row);
      return end_tensor(node.children[0], {&count, 1});
    }
    case Kind::kShaped:
      copies_.add(chunk, node.children[1].children[0], find_shape(chunk, node, row), place_.row);
      return end_tensor(node.children[1].children[0], numbers_);
  }
}

Range Gatherer::find_shape(const Chunk& chunk, const Layout& node, uint64_t row) {
  const Layout &shapes = node.children[0], &flat = node.children[1];
  const Range dimensions = chunk.range(shapes, row), elements = chunk.range(flat, row);
  if (dimensions.count > kMostDimensions) chunk.damaged("an array has too many dimensions");
  numbers_.resize(dimensions.count);
  chunk.bytes().copy(chunk.column(shapes.children[0]).values.offset + dimensions.begin * 8, dimensions.count * 8,
                     numbers_.data());
  int64_t product = 1;
  for (int64_t extent : numbers_) {
    if (extent < 0 || __builtin_mul_overflow(product, extent, &product))
      chunk.damaged("an array's shape is impossible");
  }
  if (static_cast<uint64_t>(product) != elements.count) chunk.damaged("an array's shape does not match its elements");
  return elements;
}

}  // namespace pyloader
