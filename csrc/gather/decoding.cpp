// The part of Gatherer that runs a field's RowDecoder.

#include <algorithm>
#include <numeric>

#include "common/error.h"
#include "gather/gather.h"

namespace pyloader {
namespace {

using Shape = RowDecoder::Shape;

size_t bytes_of(const RowDecoder::Output& output, const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), size_t{output.dtype.size}, std::multiplies());
}

void make_room(Buffer& buffer, size_t bytes) {
  if (buffer.capacity() > 4 * bytes) buffer = {};  // Or each would end up as large as the largest.
  buffer.reserve(bytes);
  buffer.truncate(bytes);
}

// In place if the chunk is in memory, else in `scratch`. `range` is the row's, if the node has offsets.
RowDecoder::Value value_of(const Row& row, const Layout& node, Range range, Buffer& scratch) {
  const Layout& elements = node.children.empty() ? node : node.children[0];
  if (!node.has_offsets()) range = {row.number, 1};
  if (elements.has_elements()) {
    const uint64_t each = elements.row_elements * elements.dtype.size;
    range = {range.begin * each, range.count * each};
  }
  return row.chunk->value(elements, range, scratch);
}

}  // namespace

// Any thread may call `allocate`.
void Gatherer::decode_rows(const Field& field, const Hand& hand, const Holds& holds, const Allocate& allocate) {
  const std::unique_ptr<Stage> stage = delivery_.begin_stage("pyloader::decode");
  const RowDecoder& decoder = *field.decoder;
  std::vector<std::vector<Range>> ranges;
  for (const RowDecoder::Path& path : decoder.inputs) {
    const Layout& node = field.layout.at(path);
    ranges_.resize(rows_.size());
    if (node.has_offsets()) node.children.empty() ? find_values(node) : find_ranges(node);
    ranges.push_back(ranges_);
  }
  team_.share(rows_.size(), place_, [&](size_t row, Place& place) {
    place.row = row;
    holds.check();
    std::vector<Buffer> scratch(ranges.size());
    std::vector<RowDecoder::Value> values;
    for (size_t i = 0; i < ranges.size(); ++i) {
      values.push_back(value_of(rows_[row], field.layout.at(decoder.inputs[i]), ranges[i][row], scratch[i]));
    }
    try {
      decoder.decode(values, hand.keys.at(row), [&](size_t output, const Shape& shape) {
        if (const std::optional<Shape>& fixed = decoder.outputs[output].shape; fixed && shape != *fixed) {
          throw DataError("its size is not the one that the schema and the transforms give");
        }
        return allocate(row, output, shape);
      });
    } catch (const DataError& error) {
      throw DataError(std::string(error.what()) + " (in " + rows_[row].chunk->bytes().name() + ")");
    }
  });
}

void Gatherer::decode_into(const Field& field, const Hand& hand, const Holds& holds, Parcel& parcel,
                           size_t first_tensor) {
  std::vector<uint8_t*> targets;
  while (targets.size() < field.decoder->outputs.size()) targets.push_back(parcel.data(first_tensor + targets.size()));
  decode_rows(field, hand, holds, [&](size_t row, size_t output, const Shape& shape) {
    return targets[output] + row * bytes_of(field.decoder->outputs[output], shape);
  });
}

// If all shapes are fixed, the rows are decoded later, straight into the batch. Else now, to learn their sizes.
void Gatherer::list_decoded(const Field& field, const Hand& hand, const Holds& holds, Batch& batch) {
  const std::vector<RowDecoder::Output>& outputs = field.decoder->outputs;
  const size_t rows = rows_.size();
  const auto count = static_cast<int64_t>(rows);
  const bool pads = field.form == Form::kPadded;
  const auto is_fixed = [&](const RowDecoder::Output& output) { return output.shape && !pads; };
  if (std::ranges::all_of(outputs, is_fixed)) {
    undecoded_.emplace_back(place_.field, copies_.tensors());
    for (const auto& [dtype, shape] : outputs)
      copies_.end_tensor(dtype, {&count, 1}, *shape, field.on_host, place_.field);
    return;
  }

  // An output has a buffer for each row, and uses only the first if its shape is fixed.
  std::vector<Shape> shapes(outputs.size() * rows);
  decoded_buffers_ += shapes.size();
  batch.decoded.resize(std::max(batch.decoded.size(), decoded_buffers_));
  Buffer* const buffers = batch.decoded.data() + decoded_buffers_ - shapes.size();
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!is_fixed(outputs[i])) continue;
    Shape& whole = shapes[i * rows] = *outputs[i].shape;
    whole.insert(whole.begin(), count);
    make_room(buffers[i * rows], bytes_of(outputs[i], whole));
  }
  decode_rows(field, hand, holds, [&](size_t row, size_t i, const Shape& shape) {
    if (is_fixed(outputs[i])) return buffers[i * rows].data() + row * bytes_of(outputs[i], shape);
    make_room(buffers[i * rows + row], bytes_of(outputs[i], shapes[i * rows + row] = shape));
    return buffers[i * rows + row].data();
  });
  if (pads) {
    std::vector<CopyList::Elements> elements;
    Shape all;
    for (size_t row = 0; row < rows; ++row) {
      elements.push_back({&Bytes::memory(), reinterpret_cast<uintptr_t>(buffers[row].data()), outputs[0].dtype.size});
      all.insert(all.end(), shapes[row].begin(), shapes[row].end());
    }
    return pad(field, outputs[0].dtype, elements, all);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    for (size_t row = 0; row < (outputs[i].shape ? 1 : rows); ++row) {
      copies_.add_lasting_tensor(outputs[i].dtype, buffers[i * rows + row], shapes[i * rows + row], field.on_host);
    }
  }
}

}  // namespace pyloader
