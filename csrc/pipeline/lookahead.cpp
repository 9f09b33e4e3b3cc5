#include "pipeline/lookahead.h"

#include <pthread.h>

#include <algorithm>
#include <numeric>

#include "common/error.h"
#include "source/needs.h"

namespace pyloader {
namespace {

constexpr uint64_t kLeastRequestBytes = 64 << 10;  // Checksums and latency make a smaller one cost as much.
// Once so many requests in a row were this quick, local files are taken to be in memory, and only a few are tried.
constexpr int64_t kQuickNs = 150'000;
constexpr uint64_t kQuickRequests = 64, kOneIn = 32;

}  // namespace

Lookahead::Lookahead(std::shared_ptr<const Source> source, std::shared_ptr<const Schedule> schedule, ReadAhead options)
    : source_(std::move(source)), schedule_(std::move(schedule)), options_(std::move(options)) {
  Leaves leaves;
  source_->list_leaves(options_.nodes, leaves);
  size_t lacking = 0;
  for (auto& [leaf, nodes] : leaves) {
    if (leaf->reading() == ChunkSource::Reading::kWholeChunk) {
      const auto* cache = static_cast<const ChunkCache*>(leaf);
      const size_t chunks = cache->rows().runs(), known = cache->holds_all() ? chunks : 0;
      tracks_[leaf] = {cache, cache->limits(), cache->capacity(), 0, known, std::vector<uint64_t>(chunks, known > 0)};
      lacking += options_.chunk_threads ? chunks - known : 0;
    } else if (options_.block_threads && (options_.in_place || leaf->reading() == ChunkSource::Reading::kRanges)) {
      in_blocks_[leaf] = std::move(nodes);
    }
  }
  waited_before_ = wait_seconds();
  const size_t threads =
      std::max(std::min(options_.chunk_threads, lacking), in_blocks_.empty() ? 0 : options_.block_threads);
  threads_.reserve(threads + 1);
  std::lock_guard lock(mutex_);
  try {
    for (; threads && running_ <= threads; ++running_) {
      threads_.emplace_back(running_ ? &Lookahead::load : &Lookahead::scout, this);
    }
  } catch (const std::system_error&) {  // The workers read what these threads would have.
  }
  if (!in_blocks_.empty() && running_ > 1) ready_ = 0;
}

Lookahead::~Lookahead() {
  stop();
  for (std::thread& thread : threads_) thread.join();
}

double Lookahead::wait_seconds() const {
  double total = waiting_.seconds() - waited_before_;
  for (const auto& track : tracks_) total += track.second.cache->wait_seconds();
  return total;
}

void Lookahead::advance() {
  if (threads_.empty() || ++done_ <= wake_at_) return;
  std::lock_guard lock(mutex_);
  progress_.notify_one();
}

void Lookahead::update_ready() {
  settled_ = std::max(settled_, released_);
  while (settled_ - released_ < requests_.size() && !requests_[settled_ - released_].pending) ++settled_;
  const uint64_t ready =
      settled_ - released_ < requests_.size() ? requests_[settled_ - released_].step : scouting_.load();
  if (ready <= ready_) return;
  ready_ = ready;
  readied_.notify_all();
}

bool Lookahead::wait_slowly(uint64_t step, std::chrono::milliseconds timeout) {
  Timed timed(waiting_);
  std::unique_lock lock(mutex_);
  wanted_ = std::max<uint64_t>(wanted_, step + 1);
  update_ready();
  if (step >= scouting_) progress_.notify_one();
  return readied_.wait_for(lock, timeout, [&] { return step < ready_; });
}

void Lookahead::stop() {
  std::lock_guard lock(mutex_);
  stopping_ = true;
  ready_ = UINT64_MAX;
  progress_.notify_all();
  work_.notify_all();
  readied_.notify_all();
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
    // Blocks are many and small, so the scout sleeps until an eighth of them have passed.
    wake_at_ = requests_.empty() ? UINT64_MAX : requests_[tracks_.empty() ? requests_.size() / 8 : 0].step;
    if (!requests_.empty() && (requests_.front().step < done_ || stopping_)) {
      Request passed = std::move(requests_.front());
      requests_.pop_front();
      started_ = std::max(started_, ++released_);
      passed.track ? --passed.track->held : bytes_ahead_ -= passed.bytes;
      lock.unlock();
      passed.pins.reset();
      lock.lock();
    } else if (update_ready(), stopping_ || done()) {
      return;
    } else {
      progress_.wait(lock);
    }
  }
}

void Lookahead::push(Request request) {
  std::lock_guard lock(mutex_);
  if (requests_.empty()) wake_at_ = request.step;
  if (requests_.emplace_back(std::move(request)).need.source) work_.notify_one();
}

void Lookahead::request_chunk(uint64_t step, Need need, Track& track) {
  // The first chunks fill the cache itself, and those of the consumer's own step are wanted now.
  release_until([&] {
    return track.held < std::max<size_t>(track.limits.ahead, 1) || track.requests < track.limits.fewest ||
           step <= done_ || step < wanted_;
  });
  ++track.requests;
  // A sparse view's step may need more chunks than memory holds. The workers then go through them one at a time.
  if (track.held >= track.capacity + std::max<size_t>(track.limits.ahead, 1)) return;
  ++track.held;
  push({step, need, &track, 0, std::make_shared<Pins>()});
}

std::shared_ptr<void> Lookahead::request_block(const std::vector<uint64_t>& indices, uint64_t variant) {
  const uint64_t step = scouting_;
  std::vector<Need> needs;
  source_->list_needs(indices, std::vector<uint64_t>(indices.size(), variant), needs);
  std::erase_if(needs, [&](const Need& need) { return !in_blocks_.contains(need.source); });
  if (needs.empty()) return nullptr;  // No bound on bytes would keep such blocks from piling up.
  const auto pins = std::make_shared<Pins>();
  for (const Need& need : as_requests(std::move(needs))) {
    release_until([&] { return bytes_ahead_ < options_.bytes || step <= done_ || step < wanted_; });
    const uint64_t bytes = std::max(bytes_of(need), kLeastRequestBytes);
    bytes_ahead_ += bytes;
    const bool is_left_out =
        need.source->reading() == ChunkSource::Reading::kInPlace && quick_ >= kQuickRequests && ++left_out_ % kOneIn;
    push({step, is_left_out ? Need{} : need, nullptr, bytes, pins, !is_left_out});
  }
  return {nullptr, [this, pins](void*) { left_behind_.push_back(pins); }};
}

void Lookahead::scout_steps() {
  const auto open = [&](std::vector<uint64_t>& indices, uint64_t variant) { return request_block(indices, variant); };
  Order::Follower follow;
  std::shared_ptr<void> everything;
  if (!in_blocks_.empty() && options_.all_at_once) {
    std::vector<uint64_t> indices(source_->size());
    std::iota(indices.begin(), indices.end(), 0);
    everything = open(indices, 0);
  } else if (!in_blocks_.empty()) {
    follow = schedule_->order().follow({open, schedule_->reach(), options_.run});
  }
  BatchIndices batch_rows;
  std::vector<Need> needs;
  for (uint64_t step = 0; (step = std::max<uint64_t>(step, done_)) < schedule_->steps() && !stopping_; ++step) {
    const bool lacks_chunks = options_.chunk_threads &&
                              !std::ranges::all_of(tracks_, [](const auto& track) { return track.second.complete(); });
    if (!lacks_chunks && !follow) return;
    scouting_ = step;
    if (wake_at_ < done_ || (step <= wanted_ && step > ready_)) release_until([] { return true; });
    if (follow) {
      schedule_->place(step, batch_rows);
      for (const uint64_t position : batch_rows.indices) follow(position);
      for (auto& pins : std::exchange(left_behind_, {})) push({.step = step, .pins = std::move(pins)});
    }
    if (!lacks_chunks) continue;
    schedule_->deal(step, batch_rows);
    needs.clear();
    source_->list_needs(batch_rows.indices, batch_rows.variants, needs);
    for (const Need& need : needs) {
      const auto found = tracks_.find(need.source);
      if (found == tracks_.end()) continue;
      Track& track = found->second;
      uint64_t& seen = track.last_seen[need.number];
      // The cache has dropped a chunk once as many others as it keeps have come after it.
      if (seen == 0 || track.requests - seen >= track.capacity) request_chunk(step, need, track);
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
  for (auto& pins : std::exchange(left_behind_, {})) push({.step = schedule_->steps(), .pins = std::move(pins)});
  {
    std::lock_guard lock(mutex_);
    scouted_ = true;
    scouting_ = UINT64_MAX;
    work_.notify_all();
  }
  release_until([&] { return requests_.empty(); });
  leave();
}

void Lookahead::load() {
  pthread_setname_np(pthread_self(), "pyloader-load");
  const Cancellation cancellation(&stopping_);
  for (;;) {
    Pins read;
    std::shared_ptr<Pins> pins;
    std::unique_lock lock(mutex_);
    const auto has_work = [&] {
      while (started_ < released_ + requests_.size() && !requests_[started_ - released_].need.source) ++started_;
      return started_ < released_ + requests_.size();
    };
    work_.wait(lock, [&] { return stopping_ || scouted_ || has_work(); });
    if (stopping_ || !has_work()) break;
    const uint64_t mine = started_++;
    const Need need = requests_[mine - released_].need;
    const Track* const track = requests_[mine - released_].track;
    pins = requests_[mine - released_].pins;
    lock.unlock();
    bool unreachable = false;
    const int64_t start = now_ns();
    try {
      if (track) {
        read.push_back(track->cache->fetch(need.number, {{}, &stopping_}));
      } else {
        read_ahead(need, in_blocks_.at(need.source), read);
      }
    } catch (const StorageError&) {
      unreachable = true;
    } catch (...) {
    }
    if (need.source->reading() == ChunkSource::Reading::kInPlace) quick_ = now_ns() - start < kQuickNs ? quick_ + 1 : 0;
    lock.lock();
    pins->insert(pins->end(), read.begin(), read.end());
    if (mine >= released_) requests_[mine - released_].pending = false;
    // The workers then find out for themselves, before every other request has gone through its retries.
    if (unreachable) std::ranges::for_each(requests_, [](Request& request) { request.pending = false; });
    update_ready();
  }
  leave();
}

}  // namespace pyloader
