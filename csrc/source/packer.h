#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "chunk/column_builder.h"
#include "common/recent.h"
#include "order/numbers.h"
#include "order/windowed.h"
#include "source/source.h"

namespace pyloader {

// Joins documents and cuts them into rows of one length. A sample's variant is the key of the tape that says in which
// order the chunks are joined.
class Packer final : public Source {
 public:
  struct Options {
    Layout documents;              // A list of integers, or an array of them with one dimension.
    Layout row;                    // A struct of the tokens, the position ids and the list of document lengths.
    std::vector<uint64_t> tokens;  // In each chunk, with separators.
    std::optional<uint64_t> separator;
    // The tokens before each document, and then all. A ChunkSource needs none, since its offsets tell.
    Numbers starts = {};
  };

  Packer(std::shared_ptr<const Source> source, Options options);

  uint64_t size() const override { return tokens_.total() / length(); }
  void locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
              Holds& holds) const override;
  void list_caches(std::vector<const ChunkCache*>& caches) const override { source_->list_caches(caches); }
  void list_needs(std::span<const uint64_t> indices, std::span<const uint64_t> variants,
                  std::vector<Need>& needs) const override;

 private:
  // Calls `visit(chunk's number, offset, count, ends_row)` for each run of tokens that the rows are made of.
  template <class Visit>
  void for_each_run(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Visit visit) const;
  uint64_t length() const { return options_.row.children[0].row_elements; }
  Range document(const Chunk& chunk, uint64_t row) const;
  // These add tokens to the row being built. The first returns how many the document has given.
  uint64_t add_document(const Chunk& chunk, Range range, uint64_t skip, uint64_t most, ColumnBuilder& builder) const;
  void take_from_chunk(size_t number, uint64_t offset, uint64_t count, ColumnBuilder& builder, Holds& holds) const;
  void take_listed(uint64_t first, uint64_t count, ColumnBuilder& builder, Holds& holds) const;
  // By the table of starts: the documents that hold these tokens.
  std::vector<uint64_t> documents_at(uint64_t first, uint64_t count) const;

  std::shared_ptr<const Source> source_;
  Options options_;
  const ChunkSource* chunks_;  // The source, unless its documents are listed.
  Boundaries tokens_;
  Tape stored_;
  std::vector<int64_t> positions_;  // 0, 1, 2 and so on.
  std::shared_ptr<const Bytes> memory_ = std::make_shared<Bytes>("a packed row");
  mutable Recent<Tape> tapes_;
};

}  // namespace pyloader
