#include "gather/slicing.h"

#include <algorithm>

#include "chunk/cast.h"
#include "chunk/npy.h"
#include "common/error.h"
#include "common/shape.h"
#include "common/text.h"
#include "order/hash.h"

namespace pyloader {
namespace {

using Shape = RowDecoder::Shape;

constexpr uint64_t kLongestHeader = 1 << 16, kLongestRead = 256 << 10, kLongestGap = 8 << 10;

// A dimension's draw goes by its place from the end, so that channels before it change nothing.
Range along(const Slicing& slicing, uint64_t extent, size_t from_end, uint64_t key) {
  const uint64_t size = std::min<uint64_t>(extent, slicing.sizes[slicing.sizes.size() - 1 - from_end]);
  if (slicing.keep != Slicing::Keep::kRandom) return {slicing.keep == Slicing::Keep::kLast ? extent - size : 0, size};
  const unsigned __int128 draw = derive(derive(key, slicing.label), from_end);
  return {static_cast<uint64_t>(draw * (extent - size + 1) >> 64), size};
}

[[noreturn]] void refuse(const Slicing& slicing, std::span<const int64_t> shape) {
  if (slicing.keep != Slicing::Keep::kRandom) throw StepError("it is one number, which Truncate cannot cut");
  throw StepError("its shape is " + shape_text(shape) + ", which is too small for a RandomPatch of " +
                  shape_text(slicing.sizes));
}

void check_place_is_shared(const Slicing& slicing, std::span<const int64_t> shape, PatchNotes* notes) {
  if (slicing.sharers.empty() || !notes) return;
  const std::span<const int64_t> own = shape.last(slicing.sizes.size());
  const Shape& first = notes->first(slicing.label, slicing.sharers, own);
  if (std::ranges::equal(own, first)) return;
  throw StepError("the patches of " + slicing.sharers + " are to lie at one place, but are cut from " +
                  shape_text(first) + " and " + shape_text(own) +
                  ". If they need not line up, wrap one field's transforms in Independent");
}

// Copies a box out of an array that lies in C's order.
class BoxReader {
 public:
  BoxReader(const Seekable& value, DType stored, bool is_swapped, DType made, Buffer& scratch)
      : value_(value), stored_(stored), made_(made), is_swapped_(is_swapped), scratch_(scratch) {
    if (stored.kind != made.kind || stored.size != made.size) cast_ = find_cast(stored, made);
  }

  void copy(uint64_t offset, std::span<const int64_t> shape, std::span<const Range> box, uint8_t*& target) {
    if (shape.empty()) return put(value_.read(offset, stored_.size, scratch_), target);
    const uint64_t stride = product(shape.subspan(1)) * stored_.size, count = box[0].count;
    offset += box[0].begin * stride;
    if (is_whole(shape, box, 1)) return put(value_.read(offset, count * stride, scratch_), target);
    if (!is_whole(shape, box, 2)) {
      for (uint64_t i = 0; i < count; ++i) copy(offset + i * stride, shape.subspan(1), box.subspan(1), target);
      return;
    }
    // Here each entry has one run of bytes.
    const uint64_t each = stride / shape[1], run = box[1].count * each;
    const uint64_t together = stride - run <= kLongestGap ? std::max<uint64_t>(1, kLongestRead / stride) : 1;
    for (uint64_t first = 0; first < count; first += together) {
      const uint64_t runs = std::min(together, count - first);
      const auto bytes =
          value_.read(offset + first * stride + box[1].begin * each, (runs - 1) * stride + run, scratch_);
      for (uint64_t i = 0; i < runs; ++i) put(bytes.subspan(i * stride, run), target);
    }
  }

 private:
  static bool is_whole(std::span<const int64_t> shape, std::span<const Range> box, size_t from) {
    while (from < shape.size() && box[from].count == static_cast<uint64_t>(shape[from])) ++from;
    return from >= shape.size();
  }

  void put(std::span<const uint8_t> bytes, uint8_t*& target) {
    if (is_swapped_) {
      swapped_.assign(bytes.begin(), bytes.end());
      const size_t each = stored_.kind == 'c' ? stored_.size / 2 : stored_.size;
      for (auto at = swapped_.begin(); at != swapped_.end(); at += each) std::reverse(at, at + each);
      bytes = swapped_;
    }
    const size_t count = bytes.size() / stored_.size;
    cast_ ? cast_(bytes.data(), target, count) : void(std::memcpy(target, bytes.data(), bytes.size()));
    target += count * made_.size;
  }

  const Seekable& value_;
  DType stored_, made_;
  bool is_swapped_;
  Buffer& scratch_;
  std::vector<uint8_t> swapped_;
  Cast cast_ = nullptr;
};

}  // namespace

Range Slicing::of_list(Range items, uint64_t key, PatchNotes* notes) const {
  const auto extent = static_cast<int64_t>(items.count);
  if (keep == Keep::kRandom && (sizes.size() > 1 || extent < sizes[0])) refuse(*this, {&extent, 1});
  check_place_is_shared(*this, {&extent, 1}, notes);
  const Range kept = along(*this, items.count, 0, key);
  return {items.begin + kept.begin, kept.count};
}

std::vector<Range> Slicing::of_array(std::span<const int64_t> shape, uint64_t key, PatchNotes* notes) const {
  if (shape.size() < sizes.size()) refuse(*this, shape);
  check_place_is_shared(*this, shape, notes);
  std::vector<Range> box;
  for (const int64_t extent : shape) box.push_back({0, static_cast<uint64_t>(extent)});
  const size_t first = keep == Keep::kRandom ? shape.size() - sizes.size() : 0;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (keep == Keep::kRandom && shape[first + i] < sizes[i]) refuse(*this, shape);
    box[first + i] = along(*this, shape[first + i], sizes.size() - 1 - i, key);
  }
  return box;
}

struct SliceDecoder::Array {
  DType dtype;
  Shape shape;
  uint64_t offset = 0;
  bool is_fortran = false, is_swapped = false;
};

SliceDecoder::SliceDecoder(Options options)
    : RowDecoder(options.columns, {options.output}), options_(std::move(options)) {}

SliceDecoder::Array SliceDecoder::describe(std::span<const Value> values, Buffer& scratch) const {
  const Seekable& data = *values.back().parts;
  Array array{options_.stored, options_.shape};
  if (options_.is_npy) {
    const auto start = [&](uint64_t size) { return as_text(data.read(0, std::min(size, data.size()), scratch)); };
    NpyHeader header(start(std::min(NpyHeader::size_of(start(NpyHeader::kPrefixBytes)), kLongestHeader)));
    const bool is_swapped = header.descr.starts_with('>');
    if (is_swapped) header.descr[0] = '<';
    array = {header.dtype(), header.shape, header.size, header.is_fortran, is_swapped};
    const bool is_same = array.dtype.kind == options_.stored.kind && array.dtype.size == options_.stored.size;
    const bool can_cast = find_cast(array.dtype, outputs[0].dtype);
    const auto fits = [](int64_t wanted, int64_t found) { return wanted < 0 || wanted == found; };
    if (!(is_same || (options_.casts && can_cast)) || !std::ranges::equal(options_.shape, array.shape, fits)) {
      throw DataError(header.text() + " do not fit this field's other arrays" +
                      (!is_same && !options_.casts && can_cast ? ". Add a Cast if their dtypes differ" : ""));
    }
    if (header.data_bytes() > data.size() - header.size) throw DataError("it is cut short");
    return array;
  }
  if (values.size() > 1) {
    const std::span<const uint8_t> extents = values[0].parts->read(0, values[0].parts->size(), scratch);
    array.shape.resize(extents.size() / 8);
    std::ranges::copy(extents, reinterpret_cast<uint8_t*>(array.shape.data()));
  } else if (!array.shape.empty() && array.shape[0] < 0) {
    array.shape[0] = values[0].entries;
  }
  int64_t bytes = array.dtype.size;
  for (const int64_t extent : array.shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes)) throw DataError("its array's shape is impossible");
  }
  if (static_cast<uint64_t>(bytes) != data.size()) throw DataError("its array's shape does not match its elements");
  return array;
}

void SliceDecoder::decode(std::span<const Value> values, uint64_t key, const Allocate& allocate) const {
  Buffer scratch, transposed;
  Array array = describe(values, scratch);
  std::vector<Range> box = options_.slicing.of_array(array.shape, key, values[0].notes);
  Shape kept;
  for (const Range& range : box) kept.push_back(range.count);
  if (outputs[0].shape && kept != *outputs[0].shape) {
    throw StepError("its part has the shape " + shape_text(kept) + ", beside " + shape_text(*outputs[0].shape) +
                    ". End the transforms with Pad or AsList if they differ in size");
  }
  const DType made = outputs[0].dtype;
  uint8_t* const target = allocate(0, kept);
  if (std::ranges::count(kept, 0)) return;
  if (array.is_fortran) std::ranges::reverse(array.shape), std::ranges::reverse(box);
  uint8_t* next = array.is_fortran ? transposed.extend(product(kept) * made.size) : target;
  BoxReader(*values.back().parts, array.dtype, array.is_swapped, made, scratch)
      .copy(array.offset, array.shape, box, next);
  if (array.is_fortran) copy_transposed(transposed.data(), kept, made.size, target);
}

}  // namespace pyloader
