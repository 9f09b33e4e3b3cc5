#include "chunk/chunk_cache.h"

#include <algorithm>

namespace pyloader {

std::shared_ptr<ChunkCache> ChunkCache::create(const std::vector<Size>& chunks, uint64_t byte_limit, Load load) {
  std::shared_ptr<ChunkCache> cache(new ChunkCache(byte_limit, std::move(load)), [](ChunkCache* dropped) {
    if (!dropped->fork_.inherited()) delete dropped;
  });
  for (const Size& size : chunks) {
    cache->rows_.add(size.rows);
    cache->slots_.emplace_back().bytes = size.bytes;
  }
  return cache;
}

void ChunkCache::keep_at_least(size_t chunks) {
  std::lock_guard lock(mutex_);
  fewest_ = std::max(fewest_, chunks);
}

std::shared_ptr<const Chunk> ChunkCache::load(size_t number, std::unique_lock<std::mutex>& lock) const {
  Slot& slot = slots_[number];
  slot.loading = true;
  bytes_ += slot.bytes;
  std::vector<std::shared_ptr<const Chunk>> evicted;
  for (; bytes_ > byte_limit_ && uses_.size() >= fewest_; uses_.pop_front()) {
    bytes_ -= slots_[uses_.front()].bytes;
    evicted.push_back(std::move(slots_[uses_.front()].chunk));
  }
  lock.unlock();
  evicted.clear();
  std::shared_ptr<const Chunk> chunk;
  std::exception_ptr error;
  try {
    chunk = load_(number);
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  slot.loading = false;
  loaded_.notify_all();
  if (error) {
    bytes_ -= slot.bytes;
    std::rethrow_exception(error);  // A thread that waits for this chunk tries it too, and gets its own error.
  }
  slot.use = uses_.insert(uses_.end(), number);
  return slot.chunk = chunk;
}

void ChunkCache::hold(std::span<const size_t> numbers, Holds& holds) const {
  holds.chunks.resize(holds.chunks.size() + numbers.size());
  const auto held = std::span(holds.chunks).last(numbers.size());
  std::unique_lock lock(mutex_);
  for (;;) {
    // Take all that are here before loading any, which might evict them. Wait only when others load all the rest.
    size_t missing = 0, unclaimed = numbers.size();
    for (size_t i = 0; i < numbers.size(); ++i) {
      Slot& slot = slots_[numbers[i]];
      if (held[i]) continue;
      if ((held[i] = slot.chunk)) {
        uses_.splice(uses_.end(), uses_, slot.use);
      } else if (++missing, !slot.loading) {
        unclaimed = i;
      }
    }
    if (missing == 0) return;
    holds.check();
    if (unclaimed < numbers.size()) {
      held[unclaimed] = load(numbers[unclaimed], lock);
    } else {
      loaded_.wait(lock);
    }
  }
}

const Chunk& ChunkCache::chunk(size_t number, Holds& holds) const {
  hold({&number, 1}, holds);
  return *holds.chunks.back();
}

void ChunkCache::locate(std::span<const uint64_t> indices, std::span<const uint64_t>, Row* rows, Holds& holds) const {
  std::vector<size_t> numbers;
  for (uint64_t index : indices) {
    if (const size_t number = chunk_of(index); numbers.empty() || numbers.back() != number) numbers.push_back(number);
  }
  std::ranges::sort(numbers);
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
  const size_t first = holds.chunks.size();
  hold(numbers, holds);
  for (uint64_t index : indices) {
    const size_t number = chunk_of(index), place = std::ranges::lower_bound(numbers, number) - numbers.begin();
    *rows++ = {holds.chunks[first + place].get(), index - rows_.start(number)};
  }
}

}  // namespace pyloader
