#include "chunk/npy.h"

#include <algorithm>

#include "common/buffer.h"
#include "common/error.h"
#include "common/shape.h"
#include "common/text.h"

namespace pyloader {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr size_t kMostDimensions = 32;

// The header is a Python dict, which numpy always spells in one way. A value ends at any character of `after`.
std::string_view header_value(std::string_view header, std::string_view before, std::string_view after) {
  const size_t start = header.find(before), end = header.find_first_of(after, start + before.size());
  if (start == header.npos || end == header.npos) throw DataError("it is not a .npy file of plain numbers");
  return trimmed(header.substr(start + before.size(), end - start - before.size()));
}

// With a constant size, an element is one move.
template <size_t kSize>
void transpose(const uint8_t* source, std::span<const int64_t> shape, uint64_t stride, uint8_t*& target) {
  for (int64_t i = 0; i < shape[0]; ++i, source += stride) {
    shape.size() > 1 ? transpose<kSize>(source, shape.subspan(1), stride * shape[0], target)
                     : void(std::memcpy(std::exchange(target, target + kSize), source, kSize));
  }
}

}  // namespace

uint64_t NpyHeader::size_of(std::string_view file) {
  if (file.size() < kPrefixBytes || !file.starts_with(kNpyMagic)) throw DataError("it is not a .npy file");
  return file[6] == 1 ? 10 + load_unaligned<uint16_t>(&file[8]) : uint64_t{12} + load_unaligned<uint32_t>(&file[8]);
}

NpyHeader::NpyHeader(std::string_view file) : size(size_of(file)) {
  if (size > file.size()) throw DataError("it is cut short");
  const std::string_view header = file.substr(0, size), order = header_value(header, "'fortran_order':", ",}");
  if (order != "True" && order != "False") throw DataError("its header is damaged");
  is_fortran = order == "True", descr = header_value(header, "'descr': '", "'");
  for (std::string_view rest = header_value(header, "'shape': (", ")"); !rest.empty();) {
    const std::string_view item = rest.substr(0, rest.find(','));
    if (!parse_integer(item, shape.emplace_back()) || shape.back() < 0) throw DataError("its shape is damaged");
    rest.remove_prefix(std::min(rest.size(), item.size() + 1));
  }
  if (shape.size() > kMostDimensions) throw DataError("it has too many dimensions");
}

DType NpyHeader::dtype() const {
  for (const std::string name : {"b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"}) {
    const DType found{name[0], static_cast<uint8_t>(std::stoi(name.substr(1)))};
    // Single bytes have no order, whichever the file gives.
    if (descr.find_first_of(found.size == 1 ? "|<>" : "<") == 0 && descr.substr(1) == name) return found;
  }
  return {0};
}

// As numpy does, it refuses extents whose product is too large even if another one is 0.
uint64_t NpyHeader::data_bytes() const {
  int64_t bytes = dtype().size;
  for (const int64_t extent : shape) {
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes)) throw DataError("its shape is damaged");
  }
  return std::ranges::count(shape, 0) ? 0 : bytes;
}

std::string NpyHeader::text() const { return "its dtype " + descr + " and shape " + shape_text(shape); }

void copy_transposed(const uint8_t* source, std::span<const int64_t> shape, size_t size, uint8_t* target) {
  if (shape.empty()) return void(std::memcpy(target, source, size));
  if (std::ranges::count(shape, 0)) return;
  const auto copy = size == 1   ? transpose<1>
                    : size == 2 ? transpose<2>
                    : size == 4 ? transpose<4>
                    : size == 8 ? transpose<8>
                                : transpose<16>;
  copy(source, shape, size, target);
}

}  // namespace pyloader
