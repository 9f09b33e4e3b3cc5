#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "common/clock.h"
#include "common/fork.h"
#include "source/source.h"

namespace pyloader {

// Chunks that must be downloaded or decoded to be read, of which the most recently used are kept. Each is loaded by the
// first thread that needs it. A forked child must make a cache of its own.
//
// Several datasets can share one cache, and so one limit in bytes. Their chunks are numbered through, one dataset after
// another. Each dataset belongs to a window, and each window keeps its own fewest chunks: otherwise a source of a mix
// that is read often would push out the open chunks of one that is read rarely.
//
// It also bounds the open chunks of a dataset that is read in ranges, or is too large to keep mapped. Loading such a
// chunk reads only its index.
class ChunkCache final : public ChunkSource {
 public:
  struct Size {
    uint64_t rows, bytes;
  };
  struct Limits {
    uint64_t bytes = 0;
    size_t fewest = 1;  // This many are kept even if they are past the limit in bytes.
    size_t ahead = 0;   // How many more a Lookahead may hold.
  };
  // Called with no lock held, as is a chunk's deleter.
  using Load = std::function<std::shared_ptr<const Chunk>(size_t number, const Holds& holds)>;

  struct Dataset {
    std::vector<Size> chunks;
    Layout layout;
    Load load;
    size_t window = 0;
  };

  static std::shared_ptr<ChunkCache> create(std::vector<Dataset> datasets, Reading reading = Reading::kWholeChunk);
  // For one dataset.
  static std::shared_ptr<ChunkCache> create(std::vector<Size> chunks, Layout layout, Limits limits, Load load,
                                            Reading reading = Reading::kWholeChunk);
  // The rows of one of its datasets.
  static std::shared_ptr<ChunkSource> part(std::shared_ptr<const ChunkCache> cache, size_t dataset);

  Limits limits() const;
  // `windows` says how many of the fewest chunks each window keeps. By default all are the first one's.
  // This also forgets which chunks failed to load.
  void set_limits(Limits limits, std::vector<size_t> windows = {});
  // About how many chunks the limits keep.
  size_t capacity() const;
  bool holds_all() const;
  // The time that readers have waited for loads, summed over threads.
  double wait_seconds() const { return waiting_.seconds(); }

  // Loads a chunk before it is needed, and evicts nothing for it. Readers find it for as long as the caller keeps it.
  // Null if it cannot be loaded: a reader then gets the error.
  std::shared_ptr<const Chunk> fetch(size_t number, const Holds& holds) const;

  void locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
              Holds& holds) const override;
  const Chunk& chunk(size_t number, Holds& holds) const override;
  // This also forgets which chunks failed to load.
  void notice_changes() const override;

 private:
  using Chunks = std::vector<std::shared_ptr<const Chunk>>;

  struct Slot {
    const Dataset* dataset = nullptr;
    size_t number = 0;  // In that dataset.
    uint64_t bytes = 0;
    std::weak_ptr<const Chunk> alive;
    std::shared_ptr<const Chunk> kept;
    std::list<size_t>::iterator use;
    bool loading = false, wanted = false;
    // Spares the other threads of a loop from going through the same retries.
    std::exception_ptr failure;
  };

  struct Window {
    size_t fewest = 0, kept = 0;
  };

  ChunkCache(std::vector<Dataset> datasets, Reading reading);
  // Whether to hold all these chunks for so few rows would pass the limits.
  bool are_scattered(std::span<const size_t> numbers, size_t rows) const;
  // Copies the rows out, from one chunk at a time.
  void locate_copies(std::span<const size_t> numbers, std::span<const uint64_t> indices, Row* rows, Holds& holds) const;
  // Appends these chunks to `holds`, in order.
  void hold(std::span<const size_t> numbers, Holds& holds) const;
  std::shared_ptr<const Chunk> load(size_t number, const Holds& holds, std::unique_lock<std::mutex>& lock) const;
  void note_use(size_t number, const std::shared_ptr<const Chunk>& chunk) const;
  void evict(Chunks& evicted) const;

  const ForkWitness fork_;
  const std::vector<Dataset> datasets_;
  std::vector<size_t> firsts_;  // The number of each dataset's first chunk.
  uint64_t total_bytes_ = 0;
  uint64_t typical_bytes_ = 0;  // A chunk's mean size, in the dataset where that is largest.
  mutable TimeTotal waiting_;
  mutable std::mutex mutex_;  // Guards everything below.
  mutable std::condition_variable loaded_;
  mutable std::vector<Slot> slots_;
  mutable std::list<size_t> uses_;  // The chunks that are kept, least recently used first.
  mutable std::vector<Window> windows_;
  mutable uint64_t bytes_ = 0;
  mutable bool may_evict_ = false;  // Whether a chunk was added, or the limits were set, since the last eviction.
  Limits limits_;
};

}  // namespace pyloader
