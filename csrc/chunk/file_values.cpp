#include "chunk/file_values.h"

#include <algorithm>
#include <charconv>
#include <string>

#include "common/error.h"

namespace pyloader {
namespace {

constexpr std::string_view kSpace = " \t\r\n", kNpyMagic = "\x93NUMPY";
constexpr size_t kMostDimensions = 32;

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpace)));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

bool parse_integer(std::string_view text, int64_t& value) {
  text = trimmed(text);
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size();
}

struct Npy {
  std::string_view dtype, shape_text, data;
  std::vector<int64_t> shape;
  bool is_fortran;
};

// The header is a Python dict, which numpy always spells in one way. A value ends at any character of `after`.
std::string_view header_value(std::string_view header, std::string_view before, std::string_view after) {
  const size_t start = header.find(before), end = header.find_first_of(after, start + before.size());
  if (start == header.npos || end == header.npos) throw DataError("it is not a .npy file of plain numbers");
  return trimmed(header.substr(start + before.size(), end - start - before.size()));
}

Npy parse_npy(std::string_view file) {
  if (file.size() < 12 || !file.starts_with(kNpyMagic)) throw DataError("it is not a .npy file");
  const bool is_version_1 = file[6] == 1;
  const size_t size = is_version_1 ? load_unaligned<uint16_t>(&file[8]) : load_unaligned<uint32_t>(&file[8]);
  file.remove_prefix(is_version_1 ? 10 : 12);
  if (size > file.size()) throw DataError("it is cut short");
  const std::string_view header = file.substr(0, size);
  const std::string_view order = header_value(header, "'fortran_order':", ",}");
  if (order != "True" && order != "False") throw DataError("its header is damaged");
  const std::string_view dtype = header_value(header, "'descr': '", "'");
  Npy npy{dtype, header_value(header, "'shape': (", ")"), file.substr(size), {}, order == "True"};
  for (std::string_view rest = npy.shape_text; !rest.empty();) {
    const std::string_view item = rest.substr(0, rest.find(','));
    if (!parse_integer(item, npy.shape.emplace_back()) || npy.shape.back() < 0) throw DataError("its shape is damaged");
    rest.remove_prefix(std::min(rest.size(), item.size() + 1));
  }
  if (npy.shape.size() > kMostDimensions) throw DataError("it has too many dimensions");
  return npy;
}

// As numpy does, it refuses extents whose product is too large even if another one is 0.
uint64_t byte_count(const std::vector<int64_t>& shape, int64_t bytes) {
  for (const int64_t extent : shape) {
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes)) throw DataError("its shape is damaged");
  }
  return std::ranges::count(shape, 0) ? 0 : bytes;
}

// Single bytes have no order, whichever the file gives.
bool has_dtype(const Npy& npy, char kind, size_t size) {
  return npy.dtype.find_first_of(size == 1 ? "|<>" : "<") == 0 && npy.dtype.substr(1) == kind + std::to_string(size);
}

// In Fortran's order the first index runs fastest.
void copy_transposed(const Npy& npy, uint64_t count, size_t size, uint8_t* target) {
  for (uint64_t element = 0; element < count; ++element) {
    uint64_t rest = element, place = 0;
    for (const int64_t extent : npy.shape) place = place * extent + rest % extent, rest /= extent;
    std::memcpy(target + place * size, npy.data.data() + element * size, size);
  }
}

void add_array(const Npy& npy, const Layout& node, ColumnBuilder& builder) {
  const Layout& list = node.kind == Kind::kShaped ? node.children[1] : node;
  const Layout& elements = list.kind == Kind::kRows ? list.children[0] : list;
  const size_t size = elements.dtype.size;
  std::vector<int64_t> declared = node.kind == Kind::kRows ? elements.shape : node.shape;
  if (node.kind == Kind::kRows) declared.insert(declared.begin(), -1);
  const auto fits = [](int64_t wanted, int64_t found) { return wanted < 0 || wanted == found; };
  const bool any_rank = node.kind == Kind::kShaped && declared.empty();
  if (!has_dtype(npy, elements.dtype.kind, size) || !(any_rank || std::ranges::equal(declared, npy.shape, fits))) {
    throw DataError("its dtype " + std::string(npy.dtype) + " and shape (" + std::string(npy.shape_text) +
                    ") do not fit the Array that types gives");
  }
  const uint64_t bytes = byte_count(npy.shape, size);
  if (bytes > npy.data.size()) throw DataError("it is cut short");
  if (npy.is_fortran) {
    copy_transposed(npy, bytes / size, size, builder.extend(elements, bytes));
  } else {
    builder.add_content(elements, npy.data.data(), bytes);
  }
  if (node.kind == Kind::kShaped) {
    builder.add_rows(node.children[0].children[0], npy.shape.data(), npy.shape.size());
    builder.end_row(node.children[0]);
    builder.end_rows(elements, bytes / size);
    builder.end_row(list);
  } else if (node.kind == Kind::kRows) {
    builder.end_rows(elements, npy.shape[0]);
  }
  builder.end_row(node);
}

}  // namespace

void add_file_value(std::string_view file, const Layout& node, ColumnBuilder& builder) {
  if (node.kind != Kind::kNumber) return add_array(parse_npy(file), node, builder);
  if (node.dtype.kind != 'i' || node.dtype.size != 8) throw std::invalid_argument("a file's number is an int64");
  int64_t value;
  if (!parse_integer(file, value)) throw DataError("it is not an integer");
  builder.add_rows(node, &value, 1);
}

}  // namespace pyloader
