// The part of Gatherer that makes one tensor of rows that differ in size.

#include <algorithm>

#include "common/error.h"
#include "common/shape.h"
#include "gather/gather.h"

namespace pyloader {
namespace {

constexpr int64_t kMostElements = int64_t{1} << 44;

using Extents = std::span<const int64_t>;

// Goes through the padded row, and calls `own(count)` for each run of its elements and `gap(count)` for the padding.
template <class Own, class Gap>
void walk(Extents shape, Extents padded, bool left, Own& own, Gap& gap) {
  if (product(shape) == 0) return gap(product(padded));
  const Extents inner = shape.subspan(1), padded_inner = padded.subspan(1);
  const uint64_t each = product(padded_inner), missing = (padded[0] - shape[0]) * each;
  if (left && missing) gap(missing);
  if (std::ranges::equal(inner, padded_inner)) {
    own(shape[0] * each);
  } else {
    for (int64_t i = 0; i < shape[0]; ++i) walk(inner, padded_inner, left, own, gap);
  }
  if (!left && missing) gap(missing);
}

}  // namespace

void Gatherer::list_padded(const Field& field, const Layout& node) {
  const bool shaped = node.kind == Kind::kShaped;
  const Layout& items = shaped ? node.children[1].children[0] : node.has_offsets() ? node.children[0] : node;
  std::vector<CopyList::Elements> rows;
  std::vector<int64_t> shapes;
  if (node.has_offsets()) find_lists(field, node);
  for (uint32_t& row = place_.row = 0; row < rows_.size(); ++row) {
    const auto [chunk, number] = rows_[row];
    const Range range = shaped ? find_shape(*chunk, node, number) : node.has_offsets() ? ranges_[row] : Range{number};
    if (shaped && row && numbers_.size() != shapes.size() / row) {
      throw StepError("Pad needs rows with as many dimensions, and this one has the shape " + shape_text(numbers_));
    }
    if (node.has_offsets()) shapes.push_back(range.count);
    const std::vector<int64_t>& rest = shaped ? numbers_ : items.shape;
    shapes.insert(shapes.end(), rest.begin(), rest.end());
    rows.push_back(CopyList::elements(*chunk, items, range.begin));
  }
  pad(field, items.dtype, rows, shapes);
}

void Gatherer::pad(const Field& field, DType dtype, std::span<const CopyList::Elements> rows, Extents shapes) {
  const Field::Padding& padding = field.padding;
  const int64_t count = std::ssize(rows), rank = std::ssize(shapes) / count;
  const auto shape_of = [&](size_t row) { return shapes.subspan(row * rank, rank); };
  std::vector<int64_t> padded(shapes.begin(), shapes.begin() + rank), limits(rank, -1), numbers;
  for (const auto& [number, length] : padding.dimensions) {
    place_.row = 0;
    numbers.push_back(number < 0 ? number + rank : number);
    if (numbers.back() < 0 || numbers.back() >= rank || limits[numbers.back()] >= 0) {
      throw StepError("Pad's dim does not fit the shape " + shape_text(padded));
    }
    limits[numbers.back()] = length < 0 ? INT64_MAX : length;
  }
  for (uint32_t& row = place_.row = 0; row < rows.size(); ++row) {
    for (int64_t number = 0; const int64_t extent : shape_of(row)) {
      if (limits[number] < 0 && extent != padded[number]) {
        throw StepError("its shape is " + shape_text(shape_of(row)) + ", beside " + shape_text(shape_of(0)) +
                        (numbers.empty() ? ". End the transforms with Pad or AsList if they differ in size"
                                         : ". Add " + std::to_string(number) + " to Pad's dim"));
      }
      if (limits[number] >= 0 && extent > limits[number]) {
        throw StepError("its shape is " + shape_text(shape_of(row)) + ", and Pad's length is " +
                        std::to_string(limits[number]));
      }
      padded[number] = std::max(padded[number], extent), ++number;
    }
  }
  place_.row = 0;
  double elements = count;
  for (int64_t number = 0; number < rank; ++number) {
    const int64_t limit = limits[number], unit = padding.multiple_of;
    // An empty array can claim any extent in its other dimensions.
    if (padded[number] > kMostElements) throw StepError("the padded batch would be too large");
    if (limit >= 0) padded[number] = limit < INT64_MAX ? limit : (padded[number] + unit - 1) / unit * unit;
    elements *= std::max<int64_t>(1, padded[number]);
  }
  if (elements > kMostElements) throw StepError("the padded batch would be too large");

  for (size_t row = 0; row < rows.size(); ++row) {
    uint64_t done = 0;
    auto own = [&](uint64_t size) { copies_.add(rows[row], std::exchange(done, done + size), size, row); };
    auto gap = [&](uint64_t size) { copies_.add_padding(size); };
    walk(shape_of(row), padded, padding.left, own, gap);
  }
  copies_.end_tensor(dtype, {&count, 1}, padded, field.on_host, place_.field, &field.conversion);
  if (!field.mask_on_host && !padding.sizes_on_host) return;

  std::ranges::sort(numbers);
  std::vector<int64_t> sizes, outer{count};
  for (int64_t number : numbers) outer.push_back(padded[number]);
  for (size_t row = 0; row < rows.size(); ++row) {
    for (int64_t number : numbers) sizes.push_back(shape_of(row)[number]);
  }
  if (field.mask_on_host) {
    valid_.clear();
    auto own = [&](uint64_t size) { valid_.resize(valid_.size() + size, 1); };
    auto gap = [&](uint64_t size) { valid_.resize(valid_.size() + size, 0); };
    for (size_t row = 0; row < rows.size(); ++row) {
      walk(Extents(sizes).subspan(row * numbers.size(), numbers.size()), Extents(outer).subspan(1), padding.left, own,
           gap);
    }
    copies_.add_tensor(plan_.mask_dtype, valid_.data(), outer, *field.mask_on_host);
  }
  if (padding.sizes_on_host) {
    outer = {count, std::ssize(numbers)};
    copies_.add_tensor(plan_.offset_dtype, sizes.data(), Extents(outer).first(numbers.size() > 1 ? 2 : 1),
                       *padding.sizes_on_host);
  }
}

}  // namespace pyloader
