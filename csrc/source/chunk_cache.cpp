#include "source/chunk_cache.h"

#include <algorithm>
#include <numeric>

#include "chunk/excerpt.h"
#include "common/error.h"

namespace pyloader {
namespace {

constexpr std::chrono::milliseconds kCancelCheck(50);

}  // namespace

std::shared_ptr<ChunkCache> ChunkCache::create(const std::vector<Size>& chunks, Layout layout, Limits limits,
                                               Load load) {
  std::shared_ptr<ChunkCache> cache(new ChunkCache(std::move(layout), limits, std::move(load)),
                                    [](ChunkCache* dropped) {
                                      if (!dropped->fork_.inherited()) delete dropped;
                                    });
  for (const Size& size : chunks) {
    cache->rows_.add(size.rows);
    cache->total_bytes_ += cache->slots_.emplace_back().bytes = size.bytes;
  }
  return cache;
}

ChunkCache::Limits ChunkCache::limits() const {
  std::lock_guard lock(mutex_);
  return limits_;
}

void ChunkCache::set_limits(Limits limits) {
  if (fork_.inherited()) return;
  Chunks evicted;
  std::lock_guard lock(mutex_);
  limits_ = limits;
  for (Slot& slot : slots_) slot.failure = nullptr;
  evict(evicted);
}

size_t ChunkCache::capacity() const {
  const Limits now = limits();
  return std::max<size_t>(now.fewest,
                          now.bytes >= total_bytes_ ? slots_.size() : now.bytes / (total_bytes_ / slots_.size() + 1));
}

bool ChunkCache::holds_all() const {
  std::lock_guard lock(mutex_);
  return uses_.size() == slots_.size();
}

void ChunkCache::note_use(size_t number, const std::shared_ptr<const Chunk>& chunk) const {
  Slot& slot = slots_[number];
  if (slot.kept) return uses_.splice(uses_.end(), uses_, slot.use);
  slot.kept = chunk;
  slot.use = uses_.insert(uses_.end(), number);
  bytes_ += slot.bytes;
}

// The caller drops the evicted chunks once it has unlocked.
void ChunkCache::evict(Chunks& evicted) const {
  for (; bytes_ > limits_.bytes && uses_.size() > limits_.fewest; uses_.pop_front()) {
    bytes_ -= slots_[uses_.front()].bytes;
    evicted.push_back(std::move(slots_[uses_.front()].kept));
  }
}

std::shared_ptr<const Chunk> ChunkCache::load(size_t number, const Holds& holds,
                                              std::unique_lock<std::mutex>& lock) const {
  Slot& slot = slots_[number];
  slot.loading = true;
  lock.unlock();
  std::shared_ptr<const Chunk> chunk;
  const auto finish = [&](bool lasting_failure) {
    lock.lock();
    // A load that failed long before anyone needed it may well succeed then.
    slot.failure = lasting_failure && slot.wanted ? std::current_exception() : nullptr;
    slot.alive = chunk;
    slot.loading = slot.wanted = false;
    loaded_.notify_all();
  };
  try {
    chunk = load_(number, holds);
  } catch (const DataError&) {
    finish(true);
    throw;
  } catch (const StorageError&) {
    finish(true);
    throw;
  } catch (...) {
    finish(false);
    throw;
  }
  finish(false);
  return chunk;
}

std::shared_ptr<const Chunk> ChunkCache::fetch(size_t number, const Holds& holds) const {
  try {
    std::unique_lock lock(mutex_);
    const Slot& slot = slots_[number];
    for (; slot.loading; loaded_.wait_for(lock, kCancelCheck)) holds.check();
    std::shared_ptr<const Chunk> chunk = slot.alive.lock();
    return chunk || slot.failure ? chunk : load(number, holds, lock);
  } catch (...) {
    return nullptr;
  }
}

void ChunkCache::hold(std::span<const size_t> numbers, Holds& holds) const {
  holds.chunks.resize(holds.chunks.size() + numbers.size());
  const auto held = std::span(holds.chunks).last(numbers.size());
  Chunks evicted;
  std::unique_lock lock(mutex_);
  for (;;) {
    // Take all that are here before loading any. Wait only when others load all the rest.
    size_t missing = 0, unclaimed = numbers.size();
    for (size_t i = 0; i < numbers.size(); ++i) {
      Slot& slot = slots_[numbers[i]];
      if (held[i]) continue;
      if ((held[i] = slot.alive.lock())) {
        note_use(numbers[i], held[i]);
        continue;
      }
      if (slot.failure && holds.cancelled) std::rethrow_exception(slot.failure);  // Outside a loop, try again.
      slot.wanted = true;
      if (++missing, !slot.loading) unclaimed = i;
    }
    if (missing == 0) return evict(evicted);
    holds.check();
    Timed timed(waiting_);
    if (unclaimed < numbers.size()) {
      note_use(numbers[unclaimed], held[unclaimed] = load(numbers[unclaimed], holds, lock));
    } else {
      loaded_.wait_for(lock, kCancelCheck);
    }
  }
}

void ChunkCache::list_need(size_t number, std::vector<Need>& needs) const {
  if (needs.empty() || needs.back().cache != this || needs.back().number != number) needs.push_back({this, number});
}

const Chunk& ChunkCache::chunk(size_t number, Holds& holds) const {
  hold({&number, 1}, holds);
  return *holds.chunks.back();
}

bool ChunkCache::are_scattered(std::span<const size_t> numbers, size_t rows) const {
  const Limits now = limits();
  if (now.bytes >= total_bytes_ || numbers.size() <= now.fewest) return false;
  uint64_t stored = 0;
  for (const size_t number : numbers) stored += rows_.count(number);
  return stored > 2 * rows;
}

void ChunkCache::locate_copies(std::span<const size_t> numbers, std::span<const uint64_t> indices, Row* rows,
                               Holds& holds) const {
  std::vector<std::vector<size_t>> slots(numbers.size());
  for (size_t slot = 0; slot < indices.size(); ++slot) {
    slots[std::ranges::lower_bound(numbers, chunk_of(indices[slot])) - numbers.begin()].push_back(slot);
  }
  // Those that are here come first, or the others would push them out.
  std::vector<size_t> places(numbers.size());
  std::iota(places.begin(), places.end(), 0);
  {
    std::lock_guard lock(mutex_);
    std::ranges::stable_partition(places, [&](size_t place) { return !slots_[numbers[place]].alive.expired(); });
  }
  for (const size_t place : places) {
    Holds briefly{{}, holds.cancelled};
    const Chunk& whole = chunk(numbers[place], briefly);
    std::vector<Row> wanted;
    for (const size_t slot : slots[place]) wanted.push_back({&whole, indices[slot] - rows_.start(numbers[place])});
    const Chunk* copy = holds.chunks.emplace_back(excerpt(wanted, layout_, layout_)).get();
    for (size_t i = 0; i < wanted.size(); ++i) rows[slots[place][i]] = {copy, i};
  }
}

void ChunkCache::locate(std::span<const uint64_t> indices, std::span<const uint64_t>, Row* rows, Holds& holds) const {
  std::vector<size_t> numbers;
  for (uint64_t index : indices) {
    if (const size_t number = chunk_of(index); numbers.empty() || numbers.back() != number) numbers.push_back(number);
  }
  std::ranges::sort(numbers);
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
  if (are_scattered(numbers, indices.size())) return locate_copies(numbers, indices, rows, holds);
  const size_t first = holds.chunks.size();
  hold(numbers, holds);
  for (uint64_t index : indices) {
    const size_t number = chunk_of(index), place = std::ranges::lower_bound(numbers, number) - numbers.begin();
    *rows++ = {holds.chunks[first + place].get(), index - rows_.start(number)};
  }
}

}  // namespace pyloader
