#include <pybind11/stl.h>

#include <array>

#include "bindings/core/bind.h"
#include "bindings/core/unpack.h"
#include "chunk/chunk_cache.h"
#include "chunk/crc32c.h"
#include "chunk/mixture.h"
#include "chunk/packer.h"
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

ChunkEntry to_entry(const EntryRecord& record) {
  const auto& [path, rows, bytes, index, checksum] = record;
  return {path, rows, bytes, index, checksum};
}

std::shared_ptr<Source> file_table(const CompiledSchema& schema, const std::vector<EntryRecord>& records, Access access,
                                   bool verify) {
  std::vector<ChunkEntry> entries;
  for (const EntryRecord& record : records) entries.push_back(to_entry(record));
  return std::make_shared<Table>(std::move(entries), schema.layout, ReadOptions{access, verify});
}

// `load(number)` gives a chunk's name, its columns, and the object that owns their memory.
std::shared_ptr<ChunkCache> chunk_cache(const CompiledSchema& schema,
                                        const std::vector<std::pair<uint64_t, uint64_t>>& chunks, uint64_t byte_limit,
                                        py::object load) {
  std::vector<ChunkCache::Size> sizes;
  for (const auto& [rows, bytes] : chunks) sizes.push_back({rows, bytes});
  return ChunkCache::create(sizes, byte_limit, [layout = schema.layout, load = share(std::move(load))](size_t number) {
    WithGil held;
    auto [name, columns, owner] =
        call_back(load.get(), py::make_tuple(number)).cast<std::tuple<std::string, ColumnRecords, py::object>>();
    const auto both = std::make_shared<std::pair<Chunk, std::shared_ptr<PyObject>>>(
        Chunk(std::make_shared<Bytes>(name), to_columns(columns), layout), share(std::move(owner)));
    return std::shared_ptr<const Chunk>(both, &both->first);
  });
}

std::shared_ptr<Source> mixture(const CompiledSchema& schema,
                                const std::vector<std::pair<std::shared_ptr<Source>, std::vector<size_t>>>& sources) {
  std::vector<Mixture::Part> parts;
  for (const auto& [source, columns] : sources) parts.push_back({source, columns});
  return std::make_shared<Mixture>(std::move(parts), schema.layout);
}

std::shared_ptr<Source> packer(const std::shared_ptr<Source>& source, const CompiledSchema& stored,
                               const std::vector<size_t>& path, const CompiledSchema& row, std::vector<uint64_t> tokens,
                               std::optional<uint64_t> separator) {
  auto chunks = std::dynamic_pointer_cast<const ChunkSource>(source);
  if (!chunks || chunks->rows().runs() != tokens.size()) throw std::invalid_argument("only chunks can be packed");
  return std::make_shared<Packer>(std::move(chunks),
                                  Packer::Options{stored.at(path), row.layout, std::move(tokens), separator});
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
  py::class_<ChunkCache, Source, std::shared_ptr<ChunkCache>>(module, "ChunkCache")
      .def(py::init(&chunk_cache))
      .def("keep_at_least", &ChunkCache::keep_at_least);
  module.def("mixture", &mixture, py::keep_alive<0, 2>());
  module.def("packer", &packer, py::keep_alive<0, 1>());
  module.def("read_chunk_file", [](const EntryRecord& record, bool verify) {
    Buffer whole;
    {
      WithoutGil released;
      whole = read_chunk_file(to_entry(record), verify);
    }
    return to_numpy(std::move(whole));
  });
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
