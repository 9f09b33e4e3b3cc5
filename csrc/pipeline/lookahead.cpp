#include "pipeline/lookahead.h"

#include <pthread.h>

#include <algorithm>

namespace pyloader {

Lookahead::Lookahead(std::shared_ptr<const Source> source, std::shared_ptr<const Schedule> schedule, size_t threads)
    : source_(std::move(source)), schedule_(std::move(schedule)) {
  std::vector<const ChunkCache*> caches;
  source_->list_caches(caches);
  size_t lacking = 0;
  for (const ChunkCache* cache : caches) {
    if (tracks_.contains(cache)) continue;  // The sources of a mix share one.
    const size_t chunks = cache->rows().runs();
    const bool full = cache->holds_all();
    tracks_[cache] = {cache->limits(), cache->capacity(), 0, full ? chunks : 0, std::vector<uint64_t>(chunks, full)};
    lacking += full ? 0 : chunks;
  }
  waited_before_ = wait_seconds();
  threads = std::min(threads, lacking);
  threads_.reserve(threads + 1);
  std::lock_guard lock(mutex_);
  try {
    for (; threads && running_ <= threads; ++running_) {
      threads_.emplace_back(running_ ? &Lookahead::load : &Lookahead::scout, this);
    }
  } catch (const std::system_error&) {  // The workers load what these threads would have.
  }
}

Lookahead::~Lookahead() {
  stop();
  for (std::thread& thread : threads_) thread.join();
}

double Lookahead::wait_seconds() const {
  double total = -waited_before_;
  for (const auto& track : tracks_) total += track.first->wait_seconds();
  return total;
}

void Lookahead::advance() {
  if (threads_.empty() || ++done_ <= oldest_) return;
  std::lock_guard lock(mutex_);
  progress_.notify_one();
}

void Lookahead::stop() {
  std::lock_guard lock(mutex_);
  stopping_ = true;
  progress_.notify_all();
  work_.notify_all();
}

bool Lookahead::join(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  return left_.wait_for(lock, timeout, [&] { return running_ == 0; });
}

void Lookahead::leave() {
  std::lock_guard lock(mutex_);
  --running_;
  left_.notify_all();
}

// Drops the requests that the consumer has passed, or all once it stops, until `done()` holds.
template <class Done>
void Lookahead::release_until(Done done) {
  std::unique_lock lock(mutex_);
  for (;;) {
    oldest_ = requests_.empty() ? UINT64_MAX : requests_.front().step;
    if (!requests_.empty() && (oldest_ < done_ || stopping_)) {
      Request passed = std::move(requests_.front());
      requests_.pop_front();
      started_ = std::max(started_, ++released_);
      --tracks_.at(passed.need.cache).held;
      lock.unlock();
      passed.chunk.reset();
      lock.lock();
    } else if (stopping_ || done()) {
      return;
    } else {
      progress_.wait(lock);
    }
  }
}

void Lookahead::request(uint64_t step, Need need, Track& track) {
  // The first chunks fill the cache itself, and those of the consumer's own step are wanted now.
  release_until([&] {
    return track.held < std::max<size_t>(track.limits.ahead, 1) || track.requests < track.limits.fewest ||
           step <= done_;
  });
  ++track.requests;
  // A sparse view's step may need more chunks than memory holds. The workers then go through them one at a time.
  if (track.held >= track.capacity + std::max<size_t>(track.limits.ahead, 1)) return;
  ++track.held;
  std::lock_guard lock(mutex_);
  requests_.push_back({step, need, nullptr});
  oldest_ = requests_.front().step;
  work_.notify_one();
}

void Lookahead::scout_steps() {
  BatchIndices batch_rows;
  std::vector<Need> needs;
  for (uint64_t step = 0; (step = std::max<uint64_t>(step, done_)) < schedule_->steps() && !stopping_; ++step) {
    if (std::ranges::all_of(tracks_, [](const auto& track) { return track.second.complete(); })) return;
    if (oldest_ < done_) release_until([] { return true; });
    schedule_->deal(step, batch_rows);
    needs.clear();
    source_->list_needs(batch_rows.indices, batch_rows.variants, needs);
    for (const Need& need : needs) {
      Track& track = tracks_.at(need.cache);
      uint64_t& seen = track.last_seen[need.number];
      // The cache has dropped a chunk once as many others as it keeps have come after it.
      if (seen == 0 || track.requests - seen >= track.capacity) request(step, need, track);
      seen = track.requests;
    }
  }
}

void Lookahead::scout() {
  pthread_setname_np(pthread_self(), "pyloader-scout");
  try {
    scout_steps();
  } catch (...) {  // The worker that deals the same step reports it.
  }
  {
    std::lock_guard lock(mutex_);
    scouted_ = true;
    work_.notify_all();
  }
  release_until([&] { return requests_.empty(); });
  leave();
}

void Lookahead::load() {
  pthread_setname_np(pthread_self(), "pyloader-load");
  const Holds holds{{}, &stopping_};
  for (;;) {
    std::shared_ptr<const Chunk> chunk;
    std::unique_lock lock(mutex_);
    const auto has_work = [&] { return started_ < released_ + requests_.size(); };
    work_.wait(lock, [&] { return stopping_ || scouted_ || has_work(); });
    if (stopping_ || !has_work()) break;
    const uint64_t mine = started_++;
    const Need need = requests_[mine - released_].need;
    lock.unlock();
    chunk = need.cache->fetch(need.number, holds);
    lock.lock();
    if (mine >= released_) requests_[mine - released_].chunk = std::move(chunk);
  }
  leave();
}

}  // namespace pyloader
