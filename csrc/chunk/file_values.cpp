#include "chunk/file_values.h"

#include <algorithm>

#include "chunk/npy.h"
#include "common/error.h"
#include "common/text.h"

namespace pyloader {
namespace {

void add_array(std::string_view file, const Layout& node, ColumnBuilder& builder) {
  const NpyHeader npy(file);
  const auto* const data = reinterpret_cast<const uint8_t*>(file.data()) + npy.size;
  const Layout& list = node.kind == Kind::kShaped ? node.children[1] : node;
  const Layout& elements = list.kind == Kind::kRows ? list.children[0] : list;
  const size_t size = elements.dtype.size;
  std::vector<int64_t> declared = node.kind == Kind::kRows ? elements.shape : node.shape;
  if (node.kind == Kind::kRows) declared.insert(declared.begin(), -1);
  const auto fits = [](int64_t wanted, int64_t found) { return wanted < 0 || wanted == found; };
  const bool any_rank = node.kind == Kind::kShaped && declared.empty();
  const bool has_dtype = npy.dtype().kind == elements.dtype.kind && npy.dtype().size == size;
  if (!has_dtype || !(any_rank || std::ranges::equal(declared, npy.shape, fits))) {
    throw DataError(npy.text() + " do not fit the Array that types gives");
  }
  const uint64_t bytes = npy.data_bytes();
  if (bytes > file.size() - npy.size) throw DataError("it is cut short");
  if (npy.is_fortran) {
    copy_transposed(data, npy.shape, size, builder.extend(elements, bytes));
  } else {
    builder.add_content(elements, data, bytes);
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
  if (node.kind != Kind::kNumber) return add_array(file, node, builder);
  if (node.dtype.kind != 'i' || node.dtype.size != 8) throw std::invalid_argument("a file's number is an int64");
  int64_t value;
  if (!parse_integer(file, value)) throw DataError("it is not an integer");
  builder.add_rows(node, &value, 1);
}

}  // namespace pyloader
