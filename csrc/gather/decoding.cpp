// The part of Gatherer that runs a field's RowDecoder.

#include <algorithm>
#include <array>
#include <atomic>

#include "common/error.h"
#include "common/shape.h"
#include "gather/gather.h"

namespace pyloader {
namespace {

using Shape = RowDecoder::Shape;

constexpr size_t kMostInputs = 4;
constexpr uint64_t kReviewedRows = 16;

size_t bytes_of(const RowDecoder::Output& output, const Shape& shape) { return product(shape) * output.dtype.size; }

void make_room(Buffer& buffer, size_t bytes) {
  if (buffer.capacity() > 4 * bytes) buffer = {};  // Or each would end up as large as the largest.
  buffer.reserve(bytes);
  buffer.truncate(bytes);
}

// What a decoder's input is read through.
struct Input {
  std::optional<Seekable> parts;
  Buffer scratch;
};

// `range` is the row's, if the node has offsets.
Seekable& open_value(const Row& row, const Layout& node, Range range, uint64_t inner_length, Input& input) {
  const Chunk& chunk = *row.chunk;
  const Layout& elements = node.children.empty() ? node : node.children[0];
  if (!node.has_offsets()) range = {row.number, 1};
  if (&elements != &node && elements.has_offsets()) {
    Range all{};
    for (uint64_t i = 0; i < range.count; ++i) {
      const Range inner = chunk.range(elements, range.begin + i);
      if (inner.count != inner_length) {
        throw StepError("its entry " + std::to_string(i) + " does not have " + std::to_string(inner_length) +
                        " numbers");
      }
      all = {i ? all.begin : inner.begin, all.count + inner.count};
    }
    return open_value(row, elements, all, 0, input);
  }
  if (elements.has_elements()) {
    const uint64_t each = elements.row_elements * elements.dtype.size;
    range = {range.begin * each, range.count * each};
  }
  return input.parts.emplace(chunk, elements, range);
}

}  // namespace

// Calls `visit` with the decoder's inputs for each row, on any threads.
void Gatherer::visit_rows(const Field& field, const Holds& holds, const VisitRow& visit) {
  const RowDecoder& decoder = *field.decoder;
  std::vector<std::vector<Range>> ranges;
  for (const RowDecoder::Path& path : decoder.inputs) {
    const Layout& node = field.layout.at(path);
    ranges_.resize(rows_.size());
    if (node.has_offsets()) node.children.empty() && !decoder.seeks() ? find_values(node) : find_ranges(node);
    ranges.push_back(ranges_);
  }
  const auto visit_row = [&](size_t row, ErrorLocation& place) {
    place.row = row;
    holds.check();
    std::array<Input, kMostInputs> inputs;
    std::array<RowDecoder::Value, kMostInputs> values;
    for (size_t i = 0; i < ranges.size(); ++i) {
      const Layout& node = field.layout.at(decoder.inputs[i]);
      if (node.optional && !rows_[row].chunk->is_valid(node, rows_[row].number))
        throw DataError("it has no " + decoder.subject());
      const Seekable& parts = open_value(rows_[row], node, ranges[i][row], decoder.inner_length, inputs.at(i));
      if (!decoder.seeks()) values[i] = parts.read(0, parts.size(), inputs[i].scratch);
      values[i].upright = rows_[row].chunk->column(node).upright;
      values[i].entries = ranges[i][row].count, values[i].parts = &parts;
      values[i].notes = field.entries || notes_.empty() ? nullptr : &notes_[row];
    }
    const auto linked_files = [&] {  // A mask reads its image's header too.
      std::string files;
      for (size_t i = 0; i < ranges.size(); ++i) {
        const std::string file = rows_[row].chunk->linked_file(field.layout.at(decoder.inputs[i]), ranges[i][row]);
        files += files.empty() || file.empty() ? file : ", read with " + file;
      }
      return files;
    };
    try {
      visit(row, std::span(values).first(ranges.size()));
    } catch (const StepError& error) {
      const std::string files = linked_files();
      throw StepError(error.what() + (files.empty() ? "" : " (in " + files + ")"));
    } catch (const DataError& error) {
      const std::string files = linked_files();
      throw DataError(error.what() + (" (in " + (files.empty() ? rows_[row].chunk->bytes().name() : files)) + ")");
    }
  };
  // A window's images go to one thread, since they may be frames of one video.
  const size_t each = field.entries && field.entries->share_draws
                          ? std::max<size_t>(1, rows_.size() / std::max<size_t>(1, keys_.size()))
                          : 1;
  row_sharing_.share((rows_.size() + each - 1) / each, place_, [&](size_t task, ErrorLocation& place) {
    for (size_t row = task * each; row < std::min(rows_.size(), (task + 1) * each); ++row) visit_row(row, place);
  });
}

void Gatherer::with_decoded_rows(const Field& field, const std::function<void(Keys)>& decode) {
  if (!field.entries) return decode(keys_);
  const Layout& node = field.entries->of;
  if (node.has_offsets()) find_lists(field, node);
  std::vector<Row> entries;
  std::vector<uint64_t> keys;
  Boundaries owners;
  for (size_t row = 0; row < rows_.size(); ++row) {
    const uint64_t each = node.has_offsets() ? 0 : node.shape[0];
    const Range range = node.has_offsets() ? ranges_[row] : Range{rows_[row].number * each, each};
    for (uint64_t i = 0; i < range.count; ++i) {
      entries.push_back({rows_[row].chunk, range.begin + i});
      keys.push_back(field.entries->share_draws ? keys_[row] : entry_key(keys_[row], i));
    }
    owners.add(range.count);
  }
  rows_.swap(entries);
  try {
    decode(keys);
  } catch (const DataError&) {
    rows_.swap(entries), place_.row = owners.find(place_.row);
    throw;
  }
  rows_.swap(entries);
}

// Rows of varying size are decoded before the batch is allocated, so the wait for room must come before that.
void Gatherer::wait_for_room_to_decode(const Holds& holds) {
  std::atomic<size_t> bytes = 0;
  for (place_.field = 0; place_.field < plan_.fields.size(); ++place_.field) {
    const Field& field = plan_.fields[place_.field];
    if (!field.decoder || !field.decoder->needs_measuring()) continue;
    try {
      with_decoded_rows(field, [&](Keys keys) {
        visit_rows(field, holds, [&](size_t row, std::span<const RowDecoder::Value> inputs) {
          bytes += field.decoder->measure(inputs, keys[row]);
        });
      });
    } catch (const DataError&) {  // Decoding stops at that row too, and reports the batch's first error.
    }
  }
  row_sharing_.wait_for_room(delivery_.room_for({}, bytes));
}

// Any thread may call `allocate`.
void Gatherer::decode_rows(const Field& field, Keys keys, const Holds& holds, const Allocate& allocate) {
  const std::unique_ptr<Stage> stage = delivery_.begin_stage("pyloader::decode");
  const RowDecoder& decoder = *field.decoder;
  visit_rows(field, holds, [&](size_t row, std::span<const RowDecoder::Value> inputs) {
    decoder.decode(inputs, keys[row], [&](size_t output, const Shape& shape) {
      if (const std::optional<Shape>& fixed = decoder.outputs[output].shape; fixed && shape != *fixed) {
        throw DataError("its size is not the one that the schema and the transforms give");
      }
      return allocate(row, output, shape);
    });
  });
}

// The rows are the same whichever batch asks, and so is the verdict. It is the whole field's, so it cannot be skipped.
void Gatherer::review(const Field& field, const Holds& holds) const {
  const Layout& node = field.layout.at(field.decoder->inputs[0]);
  const uint64_t count = std::min(kReviewedRows, source_.size()), variant = 0;
  std::vector<Buffer> values;
  for (uint64_t i = 0; i < count; ++i) {
    const uint64_t index = i * source_.size() / count;
    try {
      Holds briefly{{}, holds.cancelled};
      Row row;
      source_.locate({&index, 1}, {&variant, 1}, &row, briefly);
      if (field.entries) {  // Its first stands for all.
        const Range entries = row.chunk->range(field.entries->of, row.number);
        if (!entries.count) continue;
        row.number = entries.begin;
      }
      if (node.optional && !row.chunk->is_valid(node, row.number)) continue;
      Buffer value;
      row.chunk->read_value(node, row.chunk->range(node, row.number), value);
      values.push_back(std::move(value));
    } catch (const DataError&) {  // Its own batch reports it.
    }
  }
  try {
    field.decoder->review(values);
  } catch (const StepError& error) {
    throw StepError((field.name.empty() ? "" : "field " + field.name + ": ") + error.what());
  }
}

void Gatherer::decode_into(const Field& field, Keys keys, const Holds& holds, BatchBuffers& batch_buffers,
                           size_t first_tensor) {
  std::vector<uint8_t*> targets;
  while (targets.size() < field.decoder->outputs.size())
    targets.push_back(batch_buffers.data(first_tensor + targets.size()));
  decode_rows(field, keys, holds, [&](size_t row, size_t output, const Shape& shape) {
    return targets[output] + row * bytes_of(field.decoder->outputs[output], shape);
  });
}

void Gatherer::join(const Field& field, DType dtype, std::span<const CopyList::Elements> rows,
                    std::span<const int64_t> shapes) {
  const size_t rank = shapes.size() / rows.size();
  const std::span<const int64_t> entry = shapes.subspan(1, rank - 1);
  const uint64_t each = product(entry);
  numbers_.assign(1, 0);
  for (size_t row = 0; row < rows.size(); ++row) {
    copies_.add(rows[row], 0, shapes[row * rank] * each, row);
    numbers_.push_back(numbers_.back() + shapes[row * rank]);
  }
  copies_.end_tensor(dtype, {&numbers_.back(), 1}, entry, field.on_host, place_.field, &field.conversion);
  list_offsets(field);
}

// If all shapes are fixed, the rows are decoded later, straight into the batch. Else now, to learn their sizes.
void Gatherer::list_decoded(const Field& field, Keys keys, const Holds& holds, Batch& batch) {
  const std::vector<RowDecoder::Output>& outputs = field.decoder->outputs;
  const size_t rows = rows_.size();
  const auto count = static_cast<int64_t>(rows);
  const bool joins = field.form != Form::kDecoded;
  const auto is_fixed = [&](const RowDecoder::Output& output) {
    return output.shape && !(joins && &output == &outputs[0]);
  };
  if (std::ranges::all_of(outputs, is_fixed)) {
    undecoded_.emplace_back(place_.field, copies_.tensors());
    for (const auto& [dtype, shape] : outputs)
      copies_.end_tensor(dtype, {&count, 1}, *shape, field.on_host, place_.field);
    return;
  }

  // An output has a buffer for each row, and uses only the first if its shape is fixed.
  const size_t slots = std::max<size_t>(rows, 1);
  std::vector<Shape> shapes(outputs.size() * slots);
  decoded_buffers_ += shapes.size();
  batch.decoded.resize(std::max(batch.decoded.size(), decoded_buffers_));
  Buffer* const buffers = batch.decoded.data() + decoded_buffers_ - shapes.size();
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!is_fixed(outputs[i])) continue;
    Shape& whole = shapes[i * slots] = *outputs[i].shape;
    whole.insert(whole.begin(), count);
    make_room(buffers[i * slots], bytes_of(outputs[i], whole));
  }
  decode_rows(field, keys, holds, [&](size_t row, size_t i, const Shape& shape) {
    if (is_fixed(outputs[i])) return buffers[i * slots].data() + row * bytes_of(outputs[i], shape);
    make_room(buffers[i * slots + row], bytes_of(outputs[i], shapes[i * slots + row] = shape));
    return buffers[i * slots + row].data();
  });
  if (joins) {
    std::vector<CopyList::Elements> elements;
    Shape all;
    for (size_t row = 0; row < rows; ++row) {
      elements.push_back({&Bytes::memory(), reinterpret_cast<uintptr_t>(buffers[row].data()), outputs[0].dtype.size});
      all.insert(all.end(), shapes[row].begin(), shapes[row].end());
    }
    (this->*(field.form == Form::kPadded ? &Gatherer::pad : &Gatherer::join))(field, outputs[0].dtype, elements, all);
  }
  for (size_t i = joins; i < outputs.size(); ++i) {
    if (!outputs[i].shape) batch.tape.push<uint64_t>(rows);
    for (size_t row = 0; row < (outputs[i].shape ? 1 : rows); ++row) {
      copies_.add_lasting_tensor(outputs[i].dtype, buffers[i * slots + row], shapes[i * slots + row], field.on_host);
    }
  }
}

}  // namespace pyloader
