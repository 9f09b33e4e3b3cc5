#pragma once

#include <memory>
#include <vector>

#include "common/recent.h"
#include "order/numbers.h"
#include "order/windowed.h"
#include "source/packed_rows.h"

namespace pyloader {

// Joins documents and cuts them into rows of one length. A sample's variant is the key of the tape that says in which
// order the chunks are joined.
class Packer final : public Source {
 public:
  // `tokens` counts those of each chunk, with separators. `starts` has the tokens before each document, and then all;
  // a ChunkSource needs none, since its offsets tell.
  Packer(std::shared_ptr<const Source> source, Packing packing, const std::vector<uint64_t>& tokens,
         Numbers starts = {});

  uint64_t size() const override { return tokens_.total() / length(); }
  void locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
              Holds& holds) const override;
  void list_leaves(const Nodes&, Leaves& leaves) const override { source_->list_leaves(packing_.nodes(), leaves); }
  void list_needs(std::span<const uint64_t> indices, std::span<const uint64_t> variants,
                  std::vector<Need>& needs) const override;

  double token_bytes() const;
  // Brings these tokens of one of its source's chunks into memory.
  void read_ahead(const Chunk& chunk, Range tokens, Pins& pins) const;

 private:
  // Calls `visit(chunk's number, offset, count, ends_row)` for each run of tokens that the rows are made of.
  template <class Visit>
  void for_each_run(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Visit visit) const;
  uint64_t length() const { return packing_.length(); }
  // The tokens of a chunk before one of its rows, or with `rows()` all of them; and the row that holds a token.
  // With `ahead`, that reads ahead the offsets that it looks at, as will the search for any token near it.
  uint64_t tokens_before(const Chunk& chunk, uint64_t row) const;
  uint64_t row_holding(const Chunk& chunk, uint64_t token, Pins* ahead = nullptr) const;
  // These add tokens to the row being built.
  void take_from_chunk(size_t number, uint64_t offset, uint64_t count, PackedRows& packed, Holds& holds) const;
  void take_listed(uint64_t first, uint64_t count, PackedRows& packed, Holds& holds) const;
  // By the table of starts: the documents that hold these tokens.
  std::vector<uint64_t> documents_at(uint64_t first, uint64_t count) const;

  std::shared_ptr<const Source> source_;
  Packing packing_;
  Numbers starts_;
  const ChunkSource* chunks_;  // The source, unless its documents are listed.
  Boundaries tokens_;
  Tape stored_;
  mutable Recent<Tape> tapes_;
};

// Rows of whole documents, filled up with padding.
class WholePacker final : public Source {
 public:
  // `documents` lists them row by row, and `starts` has the place of each row's first, and then their number. If it
  // `truncates`, a document that has a row to itself may be longer than that.
  WholePacker(std::shared_ptr<const Source> source, Packing packing, Numbers documents, Numbers starts, bool truncates);

  uint64_t size() const override { return starts_.size() - 1; }
  void locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
              Holds& holds) const override;
  void list_leaves(const Nodes&, Leaves& leaves) const override { source_->list_leaves(packing_.nodes(), leaves); }
  void list_needs(std::span<const uint64_t> indices, std::span<const uint64_t> variants,
                  std::vector<Need>& needs) const override;

 private:
  std::vector<uint64_t> documents_of(std::span<const uint64_t> indices) const;

  std::shared_ptr<const Source> source_;
  Packing packing_;
  Numbers documents_, starts_;
  bool truncates_;
};

}  // namespace pyloader
