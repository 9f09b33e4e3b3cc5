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

// Loads chunks before a loop needs them, in the order of need.
//
// A scout deals the steps in advance and lists each chunk that the caches will lack. Other threads load those, and the
// list holds each until the consumer has passed its first step. Batches never depend on this: a chunk that is missed
// here is loaded by the worker that needs it. If no cache lacks anything, there are no threads.
class Lookahead {
 public:
  Lookahead(std::shared_ptr<const Source> source, std::shared_ptr<const Schedule> schedule, size_t threads);
  ~Lookahead();

  // The consumer has taken one more step.
  void advance();

  void stop();
  // False if a thread is still running when the time runs out. Once it is true, no chunk is held.
  bool join(std::chrono::milliseconds timeout);

  // How long readers have waited for these caches since this began.
  double wait_seconds() const;

 private:
  struct Request {
    uint64_t step;
    Need need;
    std::shared_ptr<const Chunk> chunk;
  };

  // The scout's picture of one cache.
  struct Track {
    ChunkCache::Limits limits;
    size_t capacity = 0, held = 0;
    uint64_t requests = 0;
    std::vector<uint64_t> last_seen;  // For each chunk, `requests` when it last came up; 0 if it never has.
    bool complete() const { return capacity >= last_seen.size() && requests >= last_seen.size(); }
  };

  void scout();
  void scout_steps();
  void request(uint64_t step, Need need, Track& track);
  template <class Done>
  void release_until(Done done);
  void load();
  void leave();

  const std::shared_ptr<const Source> source_;
  const std::shared_ptr<const Schedule> schedule_;
  std::map<const ChunkCache*, Track> tracks_;  // Its values belong to the scout.
  double waited_before_ = 0;
  // The consumer locks only when it passes `oldest_`, the step of the first request. Both are sequentially consistent,
  // so it sees a new request or the scout sees its progress.
  std::atomic<uint64_t> done_{0}, oldest_{UINT64_MAX};
  std::atomic<bool> stopping_{false};

  std::mutex mutex_;  // Guards everything below, and changes to `stopping_`. No chunk is dropped under it.
  std::condition_variable progress_, work_, left_;
  std::deque<Request> requests_;
  uint64_t released_ = 0, started_ = 0;  // Counts of requests.
  bool scouted_ = false;
  size_t running_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace pyloader
