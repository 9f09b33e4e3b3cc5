#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "chunk/chunk.h"
#include "common/cancellation.h"
#include "order/boundaries.h"

namespace pyloader {

// What lasts while one batch is gathered.
struct Holds {
  std::vector<std::shared_ptr<const Chunk>> chunks;  // Those that nothing else keeps in memory.
  const std::atomic<bool>* cancelled = nullptr;
  bool is_ahead = false;  // Whether no batch needs it yet.

  // Slow work calls this between its steps.
  void check() const {
    if (is_cancelled()) throw Cancelled();
  }
  bool is_cancelled() const { return cancelled && cancelled->load(std::memory_order_relaxed); }
};

class ChunkSource;
class Packer;

// A part of a chunk that must be read for some samples.
struct Need {
  const ChunkSource* source;
  size_t number;
  Range range;  // Of its rows; or of its tokens, if there is a packer.
  const Packer* packer = nullptr;
};

// Nodes of a source's layout that have one row for each of its own.
using Nodes = std::vector<Layout>;
// The lists of chunks behind a source, and what is read of each.
using Leaves = std::map<const ChunkSource*, Nodes>;

// Finds samples by what an Order resolved. Any number of threads may call it at once.
class Source {
 public:
  virtual ~Source() = default;
  // Indices lie below this.
  virtual uint64_t size() const = 0;
  // The rows stay valid as long as both this source and `holds`.
  virtual void locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
                      Holds& holds) const = 0;
  // Whether a run of indices is a run of rows whenever its first and last lie that far apart in one chunk.
  virtual bool keeps_order() const { return false; }

  // These add what lies behind some nodes of this source, and what locate() would ask of that.
  virtual void list_leaves(const Nodes& /*wanted*/, Leaves&) const {}
  virtual void list_needs(std::span<const uint64_t> /*indices*/, std::span<const uint64_t> /*variants*/,
                          std::vector<Need>&) const {}
};

// A source that is a list of chunks.
class ChunkSource : public Source {
 public:
  // What it takes to read a row of a chunk.
  enum class Reading { kInPlace, kRanges, kWholeChunk };

  uint64_t size() const final { return rows_.total(); }
  bool keeps_order() const final { return true; }
  const Boundaries& rows() const { return rows_; }
  Reading reading() const { return reading_; }
  double row_bytes() const { return row_bytes_; }  // On average, with what its links lead to.
  virtual const Chunk& chunk(size_t number, Holds& holds) const = 0;
  // Has the open files that were written to since the last call checked again as they are read.
  virtual void notice_changes() const {}

  void list_leaves(const Nodes& wanted, Leaves& leaves) const override {
    Nodes& own = leaves[this];
    own.insert(own.end(), wanted.begin(), wanted.end());
  }
  // Adds a need of one of its chunks, or extends the last.
  virtual void list_need(Need need, std::vector<Need>& needs) const {
    Need* const last = needs.empty() ? nullptr : &needs.back();
    if (last && last->source == this && last->number == need.number && last->packer == need.packer &&
        last->range.begin + last->range.count == need.range.begin) {
      last->range.count += need.range.count;
    } else {
      needs.emplace_back(need).source = this;
    }
  }
  void list_needs(std::span<const uint64_t> indices, std::span<const uint64_t>, std::vector<Need>& needs) const final {
    for (size_t i = 0, count; i < indices.size(); i += count) {
      const size_t number = chunk_of(indices[i]);
      const uint64_t most = std::min<uint64_t>(indices.size() - i, rows_.start(number + 1) - indices[i]);
      for (count = 1; count < most && indices[i + count] == indices[i] + count;) ++count;
      list_need({this, number, {indices[i] - rows_.start(number), count}}, needs);
    }
  }

 protected:
  size_t chunk_of(uint64_t index) const {
    if (index >= rows_.total()) throw std::out_of_range("sample index out of range");
    return rows_.find(index);
  }

  Boundaries rows_;
  Reading reading_ = Reading::kInPlace;
  double row_bytes_ = 0;
};

}  // namespace pyloader
