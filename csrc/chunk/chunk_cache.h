#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "chunk/source.h"
#include "common/fork.h"

namespace pyloader {

// Chunks that must be loaded into memory to be read, of which the most recently used are kept. Each is loaded by the
// first thread that needs it. A forked child must make a cache of its own.
class ChunkCache final : public ChunkSource {
 public:
  struct Size {
    uint64_t rows, bytes;
  };
  // Called with no lock held, as is a chunk's deleter.
  using Load = std::function<std::shared_ptr<const Chunk>(size_t number)>;

  static std::shared_ptr<ChunkCache> create(const std::vector<Size>& chunks, uint64_t byte_limit, Load load);

  // Keeps this many chunks even if they are past the limit in bytes.
  void keep_at_least(size_t chunks);

  void locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
              Holds& holds) const override;
  const Chunk& chunk(size_t number, Holds& holds) const override;

 private:
  struct Slot {
    uint64_t bytes = 0;
    std::shared_ptr<const Chunk> chunk;
    std::list<size_t>::iterator use;
    bool loading = false;
  };

  ChunkCache(uint64_t byte_limit, Load load) : load_(std::move(load)), byte_limit_(byte_limit) {}
  // Appends these chunks to `holds`, in order.
  void hold(std::span<const size_t> numbers, Holds& holds) const;
  std::shared_ptr<const Chunk> load(size_t number, std::unique_lock<std::mutex>& lock) const;

  const ForkWitness fork_;
  const Load load_;
  const uint64_t byte_limit_;
  mutable std::mutex mutex_;  // Guards everything below.
  mutable std::condition_variable loaded_;
  mutable std::vector<Slot> slots_;
  mutable std::list<size_t> uses_;  // The chunks in memory, least recently used first.
  mutable uint64_t bytes_ = 0;
  size_t fewest_ = 1;
};

}  // namespace pyloader
