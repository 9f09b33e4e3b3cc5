// A dataset of {id: int64, ids: List(int32), name: str, flags: Optional(bool[3])}, in real files.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "check.h"
#include "chunk/column_builder.h"
#include "chunk/crc32c.h"
#include "gather/gather.h"
#include "source/table.h"

namespace pyloader {

class HeapDelivery : public Delivery {
 public:
  struct Tensors final : BatchBuffers {
    uint8_t* data(size_t tensor) override { return bytes[tensor].data(); }
    void send() override {}
    void receive() override {}
    std::vector<std::vector<uint8_t>> bytes;
  };

  bool to_device() const override { return false; }
  void enter_thread() override {}
  std::unique_ptr<BatchBuffers> open(std::span<const TensorSpec> tensors, std::unique_ptr<BatchBuffers>) override {
    auto batch_buffers = std::make_unique<Tensors>();
    for (const TensorSpec& spec : tensors) batch_buffers->bytes.emplace_back(spec.bytes);
    return batch_buffers;
  }
};

template <class T>
std::vector<T> tensor_of(const Batch& batch, size_t number) {
  const std::vector<uint8_t>& bytes = static_cast<const HeapDelivery::Tensors&>(*batch.batch_buffers).bytes.at(number);
  std::vector<T> values(bytes.size() / sizeof(T));
  std::copy(bytes.begin(), bytes.end(), reinterpret_cast<uint8_t*>(values.data()));
  return values;
}

class Fixture {
 public:
  Fixture(size_t chunks, uint64_t rows_each) {
    const auto node = [](Kind kind, DType dtype = {}, std::vector<Layout> children = {}) {
      return Layout{kind, false, dtype, {}, std::move(children)};
    };
    const Layout flags{Kind::kArray, true, {'b', 1}, {3}, {}};
    layout = node(Kind::kStruct, {},
                  {node(Kind::kNumber, {'i', 8}), node(Kind::kList, {}, {node(Kind::kNumber, {'i', 4})}),
                   node(Kind::kText), flags});
    layout.number();
    plan->offset_dtype = {'i', 8};
    plan->fields = {{"id", Form::kDense, layout.children[0]},
                    {"ids", Form::kRagged, layout.children[1]},
                    {"name", Form::kObjects, layout.children[2]},
                    {"flags", Form::kObjects, layout.children[3]}};
    std::filesystem::create_directories(folder_);
    for (size_t i = 0; i < chunks; ++i) write_chunk(i * rows_each, rows_each);
  }
  ~Fixture() { std::filesystem::remove_all(folder_); }

  std::shared_ptr<Table> open(ReadOptions options = {}) const {
    return std::make_shared<Table>(entries, layout, options);
  }

  static void check(const Batch& batch) {
    const auto ids = tensor_of<uint64_t>(batch, 0), offsets = tensor_of<uint64_t>(batch, 2);
    const auto lists = tensor_of<uint32_t>(batch, 1);
    CHECK(ids == batch.indices);
    const uint8_t* tape = batch.tape.data();
    for (size_t row = 0; row < ids.size(); ++row) {
      CHECK(offsets[row + 1] - offsets[row] == ids[row] % 5);
      for (uint64_t k = offsets[row]; k < offsets[row + 1]; ++k) CHECK(lists[k] == ids[row]);
      const auto size = load_unaligned<uint64_t>(tape);
      CHECK(std::string(tape + 8, tape + 8 + size) == std::to_string(ids[row]));
      tape += 8 + size;
    }
    size_t tensor = 3;
    for (uint64_t id : ids) {
      CHECK(*tape++ == (id % 3 != 0));
      if (id % 3 != 0) CHECK(tensor_of<uint8_t>(batch, tensor++) == flags_of(id));
    }
  }

  void flip(size_t chunk, uint64_t position, int bit) const {
    std::fstream file(entries[chunk].path, std::ios::in | std::ios::out | std::ios::binary);
    const int byte = file.seekg(position).get();
    file.seekp(position).put(static_cast<char>(byte ^ (1 << bit)));
  }

  Layout layout;
  std::shared_ptr<Plan> plan = std::make_shared<Plan>();
  std::vector<ChunkEntry> entries;

 private:
  static std::vector<uint8_t> flags_of(uint64_t id) { return {id % 2 == 0, id % 5 == 0, id % 7 == 0}; }

  void add_row(ColumnBuilder& builder, uint64_t id) const {
    const std::vector<Layout>& fields = layout.children;
    builder.add_rows(fields[0], &id, 1);
    builder.add_rows(fields[1].children[0], std::vector<uint32_t>(id % 5, id).data(), id % 5);
    builder.end_row(fields[1]);
    builder.add_content(fields[2], std::to_string(id).data(), std::to_string(id).size());
    builder.end_row(fields[2]);
    if (id % 3 == 0) {
      builder.add_null(fields[3]);
    } else {
      builder.add_content(fields[3], flags_of(id).data(), 3);
      builder.end_row(fields[3]);
    }
    builder.end_row(layout);
  }

  void write_chunk(uint64_t first, uint64_t rows) {
    ColumnBuilder builder(layout);
    for (uint64_t id = first; id < first + rows; ++id) {
      const uint64_t bytes = builder.bytes();
      add_row(builder, id + 4);
      builder.roll_back(id - first, bytes);
      add_row(builder, id);
    }
    std::vector<uint8_t> body;
    const auto place = [&](const Buffer& buffer, bool pack) {
      const size_t offset = body.size();
      body.resize(offset + (pack ? (buffer.size() + 7) / 8 : buffer.size()));
      for (size_t i = 0; i < buffer.size(); ++i)
        body[offset + (pack ? i / 8 : i)] |= buffer.data()[i] << (pack ? i % 8 : 0);
      return Extent{offset, body.size() - offset};
    };
    std::vector<Column> columns;
    for (const ColumnBuilder::Buffers& built : builder.finish()) {
      const bool flags = columns.size() == layout.children[3].column;
      columns.push_back(
          {built.rows, place(built.validity, true), place(built.offsets, false), place(built.values, flags)});
    }
    const std::string index = encode_index(body, columns), path = folder_ / (std::to_string(first) + ".arrow");
    std::ofstream(path, std::ios::binary) << std::string(body.begin(), body.end()) << index;
    entries.push_back({path, rows, body.size() + index.size(), body.size(),
                       crc32c(reinterpret_cast<const uint8_t*>(index.data()), index.size())});
  }

  std::filesystem::path folder_ =
      std::filesystem::temp_directory_path() / ("pyloader-test-" + std::to_string(getpid()));
};

}  // namespace pyloader
