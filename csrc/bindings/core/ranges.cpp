// What pyloader/storage needs to read a file in checked ranges.
#include <pybind11/stl.h>

#include <array>

#include "bindings/core/bind.h"
#include "bindings/core/numbers.h"
#include "chunk/checksums.h"
#include "chunk/index.h"

namespace pyloader {
namespace {

std::span<uint8_t> range_of(const py::buffer_info& buffer) {
  return {static_cast<uint8_t*>(buffer.ptr), static_cast<size_t>(buffer.size * buffer.itemsize)};
}

Checksums listed_checksums(const NumberArray& records) {
  const std::span<const uint64_t> numbers = entries_of(records);
  std::vector<Checksums::Span> spans(numbers.size() / 3);
  std::vector<uint32_t> values(spans.size());
  for (size_t i = 0; i < spans.size(); ++i) {
    spans[i] = {numbers[3 * i], numbers[3 * i] + numbers[3 * i + 1]};
    values[i] = static_cast<uint32_t>(numbers[3 * i + 2]);
  }
  return {std::move(spans), std::move(values)};
}

// The size of a block, the checksums, and the seven numbers of each node.
py::tuple index_parts(const std::string& name, const py::buffer& tail, uint64_t start, uint32_t checksum) {
  const py::buffer_info buffer = tail.request();
  Index index = parse_index(name, range_of(buffer), {name, 0, start + range_of(buffer).size(), start, checksum});
  std::vector<std::array<uint64_t, 7>> nodes;
  for (const Column& at : index.columns) {
    nodes.push_back({at.rows, at.validity.offset, at.validity.size, at.offsets.offset, at.offsets.size,
                     at.values.offset, at.values.size});
  }
  return py::make_tuple(uint64_t{1} << index.block_bits, Checksums(index.block_bits, start, std::move(index.checksums)),
                        nodes);
}

}  // namespace

void bind_ranges(py::module_& module) {
  py::class_<Checksums>(module, "Checksums")
      .def(py::init(&listed_checksums))
      .def("cover", &Checksums::cover)
      .def("damaged", [](const Checksums& checksums, uint64_t offset, const py::buffer& data) {
        const py::buffer_info buffer = data.request();
        std::optional<WithoutGil> released;
        if (range_of(buffer).size() >= size_t{1} << 18) released.emplace();
        return checksums.damaged(offset, range_of(buffer));
      });
  module.def("parse_index", &index_parts);
  module.def("read_range", [](const std::string& path, uint64_t size, uint64_t offset, const py::buffer& target) {
    const py::buffer_info buffer = target.request(true);
    WithoutGil released;
    File(path, size, Access::kPread).read(offset, range_of(buffer).size(), range_of(buffer).data());
  });
  module.def("read_if_present", [](const std::string& path, uint64_t offset, const py::buffer& target) {
    const py::buffer_info buffer = target.request(true);
    WithoutGil released;
    return read_if_present(path, offset, range_of(buffer));
  });
}

}  // namespace pyloader
