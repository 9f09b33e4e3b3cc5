#pragma once

#include <optional>
#include <string>
#include <vector>

#include "source/source.h"

namespace pyloader {

// What packed rows are made of.
class Packing {
 public:
  struct Field {
    Layout documents;            // Lists of numbers, or arrays of them with one dimension.
    std::string separator, pad;  // One element each, or none.
  };

  // `row` is a struct of the fields, the position ids, the list of lengths, and the count of padding if they have pads.
  // No sequence is longer than `longest`.
  Packing(std::vector<Field> fields, Layout row, uint64_t longest);

  uint64_t length() const { return row_.children[0].row_elements; }
  uint64_t gap() const { return !fields_[0].separator.empty(); }

  Range document(const Chunk& chunk, uint64_t row, size_t field = 0) const {
    const Layout& node = fields_[field].documents;
    return node.has_offsets() ? chunk.entry(node, row) : Range{row * node.row_elements, node.row_elements};
  }

  void prefetch(const Row& row) const;
  Nodes nodes() const;  // Those of the documents.
  const Layout& first_node() const { return fields_[0].documents; }

 private:
  friend class PackedRows;

  static constexpr uint64_t kRun = 1 << 16;  // The elements of a run of padding.

  std::vector<Field> fields_;  // With their constants as a chunk has them, and a run of each pad.
  Layout row_;
  std::vector<int64_t> positions_;  // 0, 1, 2 and so on.
};

// A batch's packed rows, as a chunk that is spliced from the documents. They are copied once, into the batch.
class PackedRows {
 public:
  // `documents` is a guess, for which room is made.
  PackedRows(const Packing& packing, size_t rows, size_t documents);

  uint64_t room() const { return packing_.length() - filled_; }

  // Adds a document and its separator, from `skip` on, as a sequence of at most `most` tokens. Returns how many. They
  // are copied at once unless the chunk `lasts` as long as the batch's holds.
  uint64_t add(const Row& document, uint64_t skip, uint64_t most, bool lasts);
  void end_row();
  void finish(Row* rows, Holds& holds) &&;

 private:
  struct Spliced {
    std::vector<Bytes::Stretch> stretches;  // Each `end` holds a size until the last.
    Buffer copied;
  };

  // `offset` is in bits for booleans.
  void put(size_t field, const Bytes& bytes, uint64_t offset, uint64_t count, bool lasts);
  void put_constant(size_t field, const void* elements, uint64_t count);
  void end_sequence(uint64_t count);

  const Packing& packing_;
  size_t rows_;
  uint64_t filled_ = 0;
  struct Memory {
    std::vector<Spliced> columns;  // The fields, and the position ids.
    std::vector<uint64_t> offsets{0}, lengths, padding;
    std::optional<Chunk> chunk;
  };
  std::shared_ptr<Memory> memory_ = std::make_shared<Memory>();
};

}  // namespace pyloader
