#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "chunk/chunk.h"
#include "order/boundaries.h"

namespace pyloader {

// Thrown when nobody wants the batch any more.
struct Cancelled {};

// What lasts while one batch is gathered.
struct Holds {
  std::vector<std::shared_ptr<const Chunk>> chunks;  // Those that nothing else keeps in memory.
  const std::atomic<bool>* cancelled = nullptr;

  // Slow work calls this between its steps.
  void check() const {
    if (is_cancelled()) throw Cancelled();
  }
  bool is_cancelled() const { return cancelled && cancelled->load(std::memory_order_relaxed); }
};

class ChunkCache;

// A chunk that must be loaded before some sample can be read.
struct Need {
  const ChunkCache* cache;
  size_t number;
};

// Finds samples by what an Order resolved. Any number of threads may call it at once.
class Source {
 public:
  virtual ~Source() = default;
  // Indices lie below this.
  virtual uint64_t size() const = 0;
  // The rows stay valid as long as both this source and `holds`.
  virtual void locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
                      Holds& holds) const = 0;

  // These append the caches that lie behind this source, and what locate() would ask of them.
  virtual void list_caches(std::vector<const ChunkCache*>&) const {}
  virtual void list_needs(std::span<const uint64_t> /*indices*/, std::span<const uint64_t> /*variants*/,
                          std::vector<Need>&) const {}
};

// A source that is a list of chunks.
class ChunkSource : public Source {
 public:
  uint64_t size() const final { return rows_.total(); }
  const Boundaries& rows() const { return rows_; }
  virtual const Chunk& chunk(size_t number, Holds& holds) const = 0;
  virtual void list_need(size_t /*number*/, std::vector<Need>&) const {}
  void list_needs(std::span<const uint64_t> indices, std::span<const uint64_t>, std::vector<Need>& needs) const final {
    for (uint64_t index : indices) list_need(chunk_of(index), needs);
  }

 protected:
  size_t chunk_of(uint64_t index) const {
    if (index >= rows_.total()) throw std::out_of_range("sample index out of range");
    return rows_.find(index);
  }

  Boundaries rows_;
};

}  // namespace pyloader
