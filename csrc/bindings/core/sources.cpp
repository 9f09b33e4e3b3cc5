#include <pybind11/stl.h>

#include <array>

#include "bindings/core/bind.h"
#include "bindings/core/schema.h"
#include "chunk/crc32c.h"
#include "chunk/table.h"

namespace pyloader {
namespace {

// The members of Column, in order.
using ColumnRecords = std::vector<std::array<uint64_t, 10>>;
using EntryRecord = std::tuple<std::string, uint64_t, uint64_t, uint64_t, uint32_t>;

std::vector<Column> to_columns(const ColumnRecords& records) {
  std::vector<Column> columns;
  for (const auto& r : records) columns.push_back({r[0], {r[1], r[2]}, {r[3], r[4]}, {r[5], r[6]}, r[7], r[8], r[9]});
  return columns;
}

std::span<const uint8_t> to_span(const py::buffer_info& buffer) {
  return {static_cast<const uint8_t*>(buffer.ptr), static_cast<size_t>(buffer.size * buffer.itemsize)};
}

std::shared_ptr<Source> file_table(const CompiledSchema& schema, const std::vector<EntryRecord>& records, Access access,
                                   bool verify) {
  std::vector<ChunkEntry> entries;
  for (const auto& [path, rows, bytes, index, checksum] : records)
    entries.push_back({path, rows, bytes, index, checksum});
  return std::make_shared<Table>(std::move(entries), schema.layout, ReadOptions{access, verify});
}

std::shared_ptr<Source> memory_table(const CompiledSchema& schema, const std::string& name,
                                     const std::vector<ColumnRecords>& batches, py::handle /*owner*/) {
  const auto bytes = std::make_shared<const Bytes>(name);
  std::vector<std::unique_ptr<Chunk>> chunks;
  for (const ColumnRecords& batch : batches) {
    chunks.push_back(std::make_unique<Chunk>(bytes, to_columns(batch), schema.layout));
  }
  return std::make_shared<Table>(std::move(chunks));
}

}  // namespace

void bind_sources(py::module_& module) {
  py::enum_<Access>(module, "Access")
      .value("auto", Access::kAuto)
      .value("mmap", Access::kMap)
      .value("pread", Access::kPread);
  py::class_<Source, std::shared_ptr<Source>>(module, "Source");
  module.def("file_table", &file_table);
  module.def("memory_table", &memory_table, py::keep_alive<0, 4>());

  module.def("encode_index", [](const py::buffer& body, const ColumnRecords& columns) {
    const py::buffer_info buffer = body.request();
    std::string index;
    {
      WithoutGil released;
      index = encode_index(to_span(buffer), to_columns(columns));
    }
    return py::bytes(index);
  });
  module.def("crc32c", [](const py::buffer& data) {
    const py::buffer_info buffer = data.request();
    return crc32c(to_span(buffer).data(), to_span(buffer).size());
  });
}

}  // namespace pyloader
