#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "order/schedule.h"
#include "source/chunk_cache.h"

namespace pyloader {

// What a loop reads before it needs it.
struct ReadAhead {
  size_t chunk_threads = 0, block_threads = 0;  // For chunks that are loaded whole, and for blocks.
  Nodes nodes = {};                             // Those of the source that the loop reads.
  uint64_t bytes = 0;                           // The bound on blocks that no lane has opened yet.
  uint64_t run = 1;                             // The rows of a block, if they are not shuffled.
  bool in_place = false;                        // Whether to read the blocks of local files too.
  bool all_at_once = false;                     // Whether all rows are one block.
};

// Reads chunks and blocks before a loop needs them, in the order of need.
//
// A scout deals the steps in advance, and lists each chunk that the caches will lack and each block that a lane will
// open. Other threads read those. A chunk is held until the consumer has passed its first step, and a block until its
// lane has left it. Batches never depend on this: what is missed here, or fails, is read by the worker that needs it.
// If there is nothing to read, there are no threads.
class Lookahead {
 public:
  Lookahead(std::shared_ptr<const Source> source, std::shared_ptr<const Schedule> schedule, ReadAhead options);
  ~Lookahead();

  // The consumer has taken one more step.
  void advance();

  // Waits for a step's blocks, where reading its rows one by one would fetch much of them twice. False if the time ran
  // out.
  bool wait_for(uint64_t step, std::chrono::milliseconds timeout) {
    return step < ready_ || wait_slowly(step, timeout);
  }
  // Whether the consumer's next steps need not wait.
  bool leads_by(uint64_t steps) const { return done_ + steps <= ready_; }

  void stop();
  // False if a thread is still running when the time runs out. Once it is true, nothing is held.
  bool join(std::chrono::milliseconds timeout);

  // How long readers have waited for chunks and blocks since this began.
  double wait_seconds() const;

 private:
  // The scout's picture of one cache of whole chunks.
  struct Track {
    const ChunkCache* cache;
    ChunkCache::Limits limits;
    size_t capacity = 0, held = 0;
    uint64_t requests = 0;
    std::vector<uint64_t> last_seen;  // For each chunk, `requests` when it last came up; 0 if it never has.
    bool complete() const { return capacity >= last_seen.size() && requests >= last_seen.size(); }
  };

  // For a chunk, or for a part of a block. With no need, it only holds or counts a block up to this step.
  struct Request {
    uint64_t step;
    Need need = {};
    Track* track = nullptr;  // For a chunk.
    uint64_t bytes = 0;      // Of a block's part, until its step.
    std::shared_ptr<Pins> pins = {};
    bool pending = false;  // Whether its step must wait for it.
  };

  void scout();
  void scout_steps();
  void request_chunk(uint64_t step, Need need, Track& track);
  std::shared_ptr<void> request_block(const std::vector<uint64_t>& indices, uint64_t variant);
  void push(Request request);
  template <class Done>
  void release_until(Done done);
  void load();
  void update_ready();
  bool wait_slowly(uint64_t step, std::chrono::milliseconds timeout);
  void leave();

  const std::shared_ptr<const Source> source_;
  const std::shared_ptr<const Schedule> schedule_;
  const ReadAhead options_;
  Leaves in_blocks_;
  // The scout's own.
  std::map<const ChunkSource*, Track> tracks_;
  uint64_t bytes_ahead_ = 0, left_out_ = 0;
  std::vector<std::shared_ptr<Pins>> left_behind_;  // The blocks that lanes have left in the step being scouted.

  double waited_before_ = 0;
  TimeTotal waiting_;
  // The consumer locks only when it passes `wake_at_`, and the scout only for a request, or for a step that is wanted.
  // All are sequentially consistent, so of two threads that race, one sees what the other did.
  std::atomic<uint64_t> done_{0}, wake_at_{UINT64_MAX}, scouting_{0}, wanted_{0};
  std::atomic<uint64_t> ready_{UINT64_MAX};  // The steps below it need not wait.
  std::atomic<uint64_t> quick_{0};  // How many requests in a row found their local files in memory. Only a hint.
  std::atomic<bool> stopping_{false};

  std::mutex mutex_;  // Guards everything below, and changes to `stopping_`. No chunk or block is dropped under it.
  std::condition_variable progress_, work_, readied_, left_;
  std::deque<Request> requests_;
  uint64_t released_ = 0, settled_ = 0, started_ = 0;  // Counts of requests. None before `settled_` is pending.
  bool scouted_ = false;
  size_t running_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace pyloader
