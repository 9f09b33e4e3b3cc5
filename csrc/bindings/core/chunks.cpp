// Opens chunks: from files, from memory, and through Python for those that are downloaded or decoded.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <array>
#include <map>
#include <numeric>
#include <set>

#include "bindings/core/bind.h"
#include "bindings/core/side_thread.h"
#include "bindings/core/unpack.h"
#include "chunk/crc32c.h"
#include "chunk/projected_read.h"
#include "common/error.h"
#include "source/chunk_cache.h"
#include "source/table.h"

namespace pyloader {
namespace {

// The members of Column, in order.
using ColumnRecords = std::vector<std::array<uint64_t, 15>>;
using EntryRecord = std::tuple<std::string, uint64_t, uint64_t, uint64_t, uint32_t, std::string>;

std::vector<Column> to_columns(const ColumnRecords& records) {
  std::vector<Column> columns;
  for (const auto& r : records)
    columns.push_back({r[0],
                       {r[1], r[2]},
                       {r[3], r[4]},
                       {r[5], r[6]},
                       r[7],
                       r[8],
                       r[9],
                       static_cast<Column::Spelling>(r[10]),
                       {r[11], r[12]},
                       r[13],
                       r[14]});
  return columns;
}

std::span<const uint8_t> to_span(const py::buffer_info& buffer) {
  return {static_cast<const uint8_t*>(buffer.ptr), static_cast<size_t>(buffer.size * buffer.itemsize)};
}

ChunkEntry to_entry(const EntryRecord& record) {
  const auto& [path, rows, bytes, index, checksum, name] = record;
  return {path, rows, bytes, index, checksum, name};
}

// Past `open_bytes`, the chunks that were read longest ago are closed. That costs each batch a lock.
std::shared_ptr<ChunkSource> file_table(const CompiledSchema& schema, const py::iterable& records, Access access,
                                        bool verify, std::shared_ptr<Links> links, double row_bytes,
                                        uint64_t open_bytes) {
  std::vector<ChunkEntry> entries;
  std::vector<ChunkCache::Size> sizes;
  uint64_t bytes = 0;
  for (const py::handle record : records) {
    const ChunkEntry& entry = entries.emplace_back(to_entry(record.cast<EntryRecord>()));
    bytes += sizes.emplace_back(ChunkCache::Size{entry.rows, entry.bytes}).bytes;
  }
  const ReadOptions options{access, verify, false, std::move(links)};
  if (bytes <= open_bytes) return std::make_shared<Table>(std::move(entries), schema.layout, options, row_bytes);
  const auto open = [entries = std::move(entries), layout = schema.layout, options](size_t number, const Holds&) {
    return std::shared_ptr<const Chunk>(open_chunk(entries[number], layout, options));
  };
  return ChunkCache::create(std::move(sizes), schema.layout, {open_bytes}, open, ChunkSource::Reading::kInPlace);
}

OwnedBytes to_owned_bytes(const py::object& buffer) { return {to_span(py::buffer(buffer).request()), share(buffer)}; }

// Calls a Python function that gives a buffer. The caller holds the GIL.
OwnedBytes bytes_from(const py::function& function, const py::tuple& arguments) {
  return to_owned_bytes(call_back(function.ptr(), arguments));
}

std::shared_ptr<Chunk> projected_chunk(const CompiledSchema& stored, const EntryRecord& record,
                                       const Projection& projection, const py::function& read,
                                       const std::optional<py::function>& decompress) {
  ChunkInput input;
  input.read = [&](uint64_t offset, uint64_t size) {
    WithGil held;
    return bytes_from(read, py::make_tuple(offset, size));
  };
  if (decompress) {
    input.decompress = [&](const OwnedBytes& compressed, uint64_t size) {
      WithGil held;
      const py::array_t<uint8_t> view(compressed.bytes.size(), compressed.bytes.data(),
                                      static_cast<PyObject*>(compressed.owner.get()));
      return bytes_from(*decompress, py::make_tuple(view, size));
    };
  }
  WithoutGil released;
  return std::const_pointer_cast<Chunk>(read_projected(to_entry(record), stored.layout, projection, input));
}

// So that the engine can remember the error, and skip the rows of a damaged chunk.
[[noreturn]] void rethrow_natively(const py::error_already_set& error) {
  const py::module_ errors = py::module_::import("pyloader.errors");
  const auto message = [&] {
    return checked(PyUnicode_EncodeFSDefault(py::str(error.value()).ptr())).cast<std::string>();
  };
  if (error.matches(errors.attr("CorruptDataError"))) throw DataError(message());
  if (error.matches(errors.attr("StorageError"))) throw StorageError(message());
  throw error;
}

// How long the main thread waits for work that it has set aside, and can do without.
constexpr std::chrono::seconds kPatience(1);

// Its finalizer may give up a lock, and would swallow an interrupt.
std::shared_ptr<PyObject> share_owner(py::object owner) {
  return {nullptr, [owner = share(std::move(owner))](PyObject*) mutable {
            if (!hears_signals()) return owner.reset();
            WithGil held;
            WithoutGil released;
            aside([last = std::move(owner)]() mutable { last.reset(); }).wait_for(kPatience);
          }};
}

// Calls `function(*arguments, is_cancelled)`, and has `convert` take its result.
template <class Convert, class... Arguments>
auto load_in_python(PyObject* function, const Holds& holds, Convert convert, Arguments... arguments) {
  WithGil held;
  try {
    const py::cpp_function is_cancelled([&holds] { return holds.is_cancelled(); });
    return convert(call_back(function, py::make_tuple(arguments..., is_cancelled)));
  } catch (const py::error_already_set& error) {
    holds.check();
    rethrow_natively(error);
  }
}

// The same for any thread. Ctrl-C ends the wait and cancels the load, which then gives up its locks as after any
// failure.
template <class Convert, class... Arguments>
auto load_with(const std::shared_ptr<PyObject>& function, const Holds& holds, Convert convert, Arguments... arguments) {
  if (!hears_signals()) return load_in_python(function.get(), holds, convert, arguments...);
  const auto cancelled = std::make_shared<std::atomic<bool>>(false);
  WithGil held;
  auto loaded = aside([=] { return load_in_python(function.get(), {{}, cancelled.get()}, convert, arguments...); });
  try {
    wait_until([&](std::chrono::milliseconds timeout) {
      *cancelled = holds.is_cancelled();
      return loaded.wait_for(timeout) == std::future_status::ready;
    });
  } catch (const py::error_already_set&) {
    *cancelled = true;
    WithoutGil released;
    loaded.wait_for(kPatience);
    throw;
  }
  return loaded.get();
}

// From a Chunk, and the object that owns its memory or its file.
std::shared_ptr<const Chunk> to_owned_chunk(const py::object& loaded) {
  auto [chunk, owner] = loaded.cast<std::pair<std::shared_ptr<Chunk>, py::object>>();
  // Members go in reverse: the chunk is unmapped before its owner lets the file be evicted.
  const auto both = std::make_shared<std::pair<std::shared_ptr<PyObject>, std::shared_ptr<Chunk>>>(
      share_owner(std::move(owner)), std::move(chunk));
  return {both, both->second.get()};
}

// `read(offset, size, is_ahead, is_cancelled)` gives a buffer.
std::shared_ptr<Pages> pages(uint64_t size, uint64_t page_bytes, const py::function& read,
                             std::shared_ptr<PageCache> cache) {
  const auto call = [read = share(read)](uint64_t offset, uint64_t count, bool is_ahead) {
    return load_with(read, {{}, Cancellation::flag()}, to_owned_bytes, offset, count, is_ahead);
  };
  return std::make_shared<Pages>(size, page_bytes, call, std::move(cache));
}

// A dataset's schema, the rows and bytes of each of its chunks, `load(number, is_cancelled)`, and its window.
using CachedRecord =
    std::tuple<std::shared_ptr<CompiledSchema>, std::vector<std::pair<uint64_t, uint64_t>>, py::object, size_t>;

std::shared_ptr<ChunkCache> chunk_cache(const std::vector<CachedRecord>& records, bool in_ranges) {
  std::vector<ChunkCache::Dataset> datasets;
  for (const auto& [schema, chunks, function, window] : records) {
    std::vector<ChunkCache::Size> sizes;
    for (const auto& [rows, bytes] : chunks) sizes.push_back({rows, bytes});
    const auto load = [load = share(function)](size_t number, const Holds& holds) {
      return load_with(load, holds, to_owned_chunk, number);
    };
    datasets.push_back({std::move(sizes), schema->layout, load, window});
  }
  using enum ChunkSource::Reading;
  return ChunkCache::create(std::move(datasets), in_ranges ? kRanges : kWholeChunk);
}

// The columns are ranges of the pages.
std::shared_ptr<Chunk> paged_chunk(const CompiledSchema& schema, const std::string& name, const ColumnRecords& records,
                                   const std::shared_ptr<Pages>& pages) {
  std::vector<Column> columns = to_columns(records);
  for (const Column& column : columns) {
    for (const auto& [offset, size] : {column.validity, column.offsets, column.values, column.codes}) {
      if (offset > pages->size() || size > pages->size() - offset) {
        throw DataError(name + " is damaged: its index points outside its data");
      }
    }
  }
  return std::make_shared<Chunk>(std::make_shared<Bytes>(name, pages), std::move(columns), schema.layout);
}

// `download(path)` gives the bytes of a file that is not local.
std::shared_ptr<Links> links_to_files(std::string folder, const py::function& download) {
  Links links{.columns = {}, .folder = std::move(folder), .confined = false};
  links.download = [download = share(download)](const std::string& path, Buffer& target) {
    WithGil held;
    try {
      const py::buffer_info file = py::buffer(call_back(download.get(), py::make_tuple(py::bytes(path)))).request();
      target.append(file.ptr, to_span(file).size());
    } catch (const py::error_already_set& error) {
      rethrow_natively(error);
    }
  };
  return std::make_shared<Links>(std::move(links));
}

using FilesByEnd = std::map<uintptr_t, std::shared_ptr<const File>>;

// The mapped files that these columns lie in.
Bytes::Files files_behind(const std::vector<Column>& columns, const FilesByEnd& mapped) {
  std::set<std::shared_ptr<const File>> files;
  for (const Column& column : columns) {
    for (const Extent& extent : {column.validity, column.offsets, column.values, column.codes}) {
      const auto next = mapped.upper_bound(extent.offset);
      if (extent.size && next != mapped.end() && next->first - next->second->size() <= extent.offset) {
        files.insert(next->second);
      }
    }
  }
  return {files.begin(), files.end()};
}

std::shared_ptr<Source> memory_table(const CompiledSchema& schema,
                                     const std::vector<std::pair<std::string, ColumnRecords>>& batches,
                                     py::handle /*owner*/, const std::vector<std::shared_ptr<File>>& mapped,
                                     double row_bytes) {
  FilesByEnd by_end;
  for (const auto& file : mapped) by_end[reinterpret_cast<uintptr_t>(file->map()) + file->size()] = file;
  std::shared_ptr<const Bytes> bytes;
  Bytes::Files files;
  std::vector<std::unique_ptr<Chunk>> chunks;
  for (const auto& [name, records] : batches) {
    std::vector<Column> columns = to_columns(records);
    const Bytes::Files before = std::exchange(files, files_behind(columns, by_end));
    if (!bytes || bytes->name() != name || files != before) bytes = std::make_shared<const Bytes>(name, files);
    chunks.push_back(std::make_unique<Chunk>(bytes, std::move(columns), schema.layout));
  }
  return std::make_shared<Table>(std::move(chunks), row_bytes);
}

}  // namespace

void bind_chunks(py::module_& module) {
  py::enum_<Access>(module, "Access")
      .value("auto", Access::kAuto)
      .value("mmap", Access::kMap)
      .value("pread", Access::kPread);
  py::class_<ChunkSource, Source, std::shared_ptr<ChunkSource>>(module, "ChunkSource")
      .def("notice_changes", [](const ChunkSource& source) {
        WithoutGil released;
        source.notice_changes();
      });
  py::class_<PageCache, std::shared_ptr<PageCache>>(module, "PageCache").def(py::init<uint64_t>());
  py::class_<Pages, std::shared_ptr<Pages>>(module, "Pages").def(py::init(&pages));
  module.def("paged_chunk", &paged_chunk);
  py::class_<ChunkCache, ChunkSource, std::shared_ptr<ChunkCache>>(module, "ChunkCache")
      .def(py::init(&chunk_cache), py::arg(), py::arg("in_ranges") = false)
      .def("part",
           [](const std::shared_ptr<ChunkCache>& cache, size_t dataset) -> std::shared_ptr<Source> {
             return ChunkCache::part(cache, dataset);
           })
      .def("set_limits", [](ChunkCache& cache, uint64_t bytes, const std::vector<size_t>& windows, size_t ahead) {
        cache.set_limits({bytes, std::accumulate(windows.begin(), windows.end(), size_t{0}), ahead}, windows);
      });
  py::class_<File, std::shared_ptr<File>>(module, "MappedFile", py::buffer_protocol())
      .def(py::init([](std::string path) {
        WithoutGil released;
        return std::make_shared<File>(std::move(path));
      }))
      .def_buffer([](const File& file) {
        static constexpr uint8_t kEmpty = 0;
        return py::buffer_info(file.map() ? file.map() : &kEmpty, static_cast<py::ssize_t>(file.size()));
      })
      .def("check", [](const File& file) {
        WithoutGil released;
        claim_bus_errors();
        file.was_touched();
        file.throw_if_lost();
      });
  py::class_<Chunk, std::shared_ptr<Chunk>>(module, "Chunk");
  py::class_<Links, std::shared_ptr<Links>>(module, "Links")
      .def(py::init([](std::vector<size_t> columns, std::string folder, uint64_t first,
                       const std::vector<std::tuple<std::string, std::string, std::shared_ptr<Pages>>>& archives) {
        Links links{std::move(columns), std::move(folder), first, {}};
        for (const auto& [path, name, pages] : archives) links.archives.push_back({path, name, pages});
        return links;
      }));
  module.def("links_to_files", &links_to_files);
  module.def(
      "memory_chunk",
      [](const CompiledSchema& schema, const std::string& name, const ColumnRecords& columns,
         std::shared_ptr<Links> links) {
        const auto chunk = std::make_shared<Chunk>(std::make_shared<Bytes>(name), to_columns(columns), schema.layout);
        if (links) chunk->link(links);
        return chunk;
      },
      py::arg(), py::arg(), py::arg(), py::arg("links") = py::none());
  module.def("file_chunk", [](const CompiledSchema& schema, const EntryRecord& record, Access access, bool verify) {
    WithoutGil released;
    return std::shared_ptr<Chunk>(open_chunk(to_entry(record), schema.layout, {access, verify, true}));
  });
  module.def("projected_chunk", &projected_chunk);
  module.attr("LINK_MARK") = py::bytes(kLinkMark);
  module.def("read_chunk_file", [](const EntryRecord& record, bool verify) {
    Buffer whole;
    {
      WithoutGil released;
      whole = read_chunk_file(to_entry(record), verify);
    }
    return to_numpy(std::move(whole));
  });
  module.def("file_table", &file_table, py::arg(), py::arg(), py::arg(), py::arg(), py::arg("links") = py::none(),
             py::arg("row_bytes") = 0, py::arg("open_bytes") = UINT64_MAX);
  module.def("memory_table", &memory_table, py::keep_alive<0, 3>(), py::arg(), py::arg(), py::arg(),
             py::arg("mapped") = py::tuple(), py::arg("row_bytes") = 0);

  module.def("encode_index", [](const py::buffer& body, const ColumnRecords& columns) {
    const py::buffer_info buffer = body.request();
    std::string index;
    {
      WithoutGil released;
      index = encode_index(to_span(buffer), to_columns(columns));
    }
    return py::bytes(index);
  });
  module.def("memory_file", [] {  // Some builds of Python lack os.memfd_create.
    const int descriptor = memfd_create("pyloader", MFD_CLOEXEC);
    if (descriptor < 0) throw StorageError("cannot make a file in memory: " + std::generic_category().message(errno));
    return descriptor;
  });
  module.def("crc32c", [](const py::buffer& data) {
    const py::buffer_info buffer = data.request();
    std::optional<WithoutGil> released;
    if (to_span(buffer).size() >= size_t{1} << 20) released.emplace();
    return crc32c(to_span(buffer).data(), to_span(buffer).size());
  });
}

}  // namespace pyloader
