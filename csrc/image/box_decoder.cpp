#include "image/box_decoder.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "chunk/cast.h"

namespace pyloader {
namespace {

using Box = std::array<double, 4>;
using Format = BoxDecoder::Format;

constexpr DType kDouble{'f', 8};
constexpr double kLargestFraction = 2;  // A box may reach past its image.

std::vector<RowDecoder::Path> inputs_of(const BoxDecoder::Options& options) {
  std::vector<RowDecoder::Path> paths{options.boxes.path, options.labels.value_or(options.boxes).path};
  paths.insert(paths.end(), options.image.columns.begin(), options.image.columns.end());
  return paths;
}

Box to_corners(Box box, Format format) {
  const auto [x, y, width, height] = box;
  if (format == Format::kCornerAndSize) return {x, y, x + width, y + height};
  return format == Format::kCorners ? box : Box{x - width / 2, y - height / 2, x + width / 2, y + height / 2};
}

Box from_corners(Box box, Format format) {
  const auto [left, top, right, bottom] = box;
  if (format == Format::kCornerAndSize) return {left, top, right - left, bottom - top};
  return format == Format::kCorners ? box : Box{(left + right) / 2, (top + bottom) / 2, right - left, bottom - top};
}

Box scaled(Box box, double across, double down) {
  return {box[0] * across, box[1] * down, box[2] * across, box[3] * down};
}

// Fractions that are read as pixels all lie in the image's first pixels. Whole numbers there are placeholders.
void check_unit(std::span<const Box> boxes, bool normalized, Size size) {
  double largest = 0;
  bool all_whole = true;
  for (const Box& box : boxes) {
    for (double number : box) largest = std::max(largest, number), all_whole &= number == std::trunc(number);
  }
  if (normalized && largest > kLargestFraction) {
    throw StepError("its boxes reach " + std::to_string(largest) +
                    ", which is no fraction of the image. Leave out normalized=True for boxes in pixels");
  }
  if (!normalized && largest < kLargestFraction && !all_whole && std::min(size.first, size.second) > kLargestFraction) {
    throw StepError(
        "its boxes all lie within the image's first pixels. Pass normalized=True to Boxes for fractions of the image");
  }
}

// Returns whether anything is left of it. A sliver that only rounding has left counts as nothing.
bool clip(Box& box, Size size) {
  for (int i = 0; i < 4; ++i) box[i] = std::clamp<double>(box[i], 0, i % 2 ? size.second : size.first);
  return box[2] - box[0] > 1e-4 && box[3] - box[1] > 1e-4;
}

bool follow(Box& box, const Drawn& drawn) {
  if (box[0] == box[2] || box[1] == box[3]) return false;
  for (const Move& move : drawn.moves) {
    const Box before = box;
    for (int axis = 0; axis < 2; ++axis) {
      const double* const row = move.matrix.data() + 3 * axis;
      const auto [x_low, x_high] = std::minmax({row[0] * before[0], row[0] * before[2]});
      const auto [y_low, y_high] = std::minmax({row[1] * before[1], row[1] * before[3]});
      box[axis] = x_low + y_low + row[2], box[axis + 2] = x_high + y_high + row[2];
    }
    if (move.clips && !clip(box, move.size)) return false;
  }
  return clip(box, drawn.size);
}

}  // namespace

BoxDecoder::BoxDecoder(Options options)
    : RowDecoder(inputs_of(options), {Output{options.dtype, std::nullopt}}, 4), options_(std::move(options)) {}

void BoxDecoder::decode(std::span<const Value> values, uint64_t key, const Allocate& allocate) const {
  const size_t numbers = values[0].size() / options_.boxes.dtype.size;
  if (numbers % 4) throw StepError("a box has 4 numbers, and its boxes have " + std::to_string(numbers) + " in all");
  std::vector<Box> boxes(numbers / 4);
  find_cast(options_.boxes.dtype, kDouble)(values[0].data(), reinterpret_cast<uint8_t*>(boxes.data()), numbers);
  const ImageSource::Header image = options_.image.measure(values.subspan(2));
  if (options_.image.exif_by_source && image.orientation != 1 && !boxes.empty()) refuse_turned();
  Drawn drawn;
  draw(options_.steps, image.size, key, options_.image.decode.max_pixels, drawn);
  std::vector<size_t> kept;
  std::vector<Box> moved(boxes.size());
  for (size_t i = 0; i < boxes.size(); ++i) {
    Box box = to_corners(boxes[i], options_.format);
    if (!(box[0] <= box[2] && box[1] <= box[3] && box[2] - box[0] + box[3] - box[1] < 1e15)) {
      throw StepError("box " + std::to_string(i) +
                      " ends before it begins, or is not finite. Is the format of Boxes right?");
    }
    if (options_.normalized) box = scaled(box, image.size.first, image.size.second);
    if (!follow(box, drawn)) continue;
    if (options_.normalized) box = scaled(box, 1.0 / drawn.size.first, 1.0 / drawn.size.second);
    kept.push_back(i), moved[i] = from_corners(box, options_.format);
  }
  check_unit(boxes, options_.normalized, image.size);

  const Column& column = options_.labels ? *options_.labels : Column{{}, kDouble, {4}};
  const auto* entries = options_.labels ? values[1].data() : reinterpret_cast<const uint8_t*>(moved.data());
  const size_t each = std::accumulate(column.entry.begin(), column.entry.end(), size_t{1}, std::multiplies());
  if (options_.labels && values[1].size() != boxes.size() * each * column.dtype.size) {
    throw StepError("it does not have one entry for each of the " + std::to_string(boxes.size()) + " boxes");
  }
  Shape shape = column.entry;
  shape.insert(shape.begin(), kept.size());
  uint8_t* target = allocate(0, shape);
  const Cast cast = find_cast(column.dtype, options_.dtype);
  for (size_t i : kept) {
    cast(entries + i * each * column.dtype.size, std::exchange(target, target + each * options_.dtype.size), each);
  }
}

}  // namespace pyloader
