#include "source/chunk_cache.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "chunk/excerpt.h"
#include "chunk/files_read.h"
#include "common/error.h"

namespace pyloader {
namespace {

// A run of a cache's chunks, numbered from 0.
class CachePart final : public ChunkSource {
 public:
  CachePart(std::shared_ptr<const ChunkCache> cache, size_t first, size_t count)
      : cache_(std::move(cache)), first_(first) {
    for (size_t number = first; number < first + count; ++number) rows_.add(cache_->rows().count(number));
  }

  void locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
              Holds& holds) const override {
    std::vector<uint64_t> shifted(indices.begin(), indices.end());
    for (uint64_t& index : shifted) {
      if (index >= size()) throw std::out_of_range("sample index out of range");
      index += cache_->rows().start(first_);
    }
    cache_->locate(shifted, variants, rows, holds);
  }
  const Chunk& chunk(size_t number, Holds& holds) const override { return cache_->chunk(first_ + number, holds); }
  void list_leaves(const Nodes& wanted, Leaves& leaves) const override { cache_->list_leaves(wanted, leaves); }
  void list_need(Need need, std::vector<Need>& needs) const override {
    need.number += first_;
    cache_->list_need(need, needs);
  }

 private:
  std::shared_ptr<const ChunkCache> cache_;
  size_t first_;
};

}  // namespace

ChunkCache::ChunkCache(std::vector<Dataset> datasets, Reading reading) : datasets_(std::move(datasets)) {
  for (const Dataset& dataset : datasets_) {
    firsts_.push_back(slots_.size());
    windows_.resize(std::max(windows_.size(), dataset.window + 1));
    uint64_t bytes = 0;
    for (size_t number = 0; number < dataset.chunks.size(); ++number) {
      Slot& slot = slots_.emplace_back();
      slot.dataset = &dataset, slot.number = number, slot.bytes = dataset.chunks[number].bytes;
      rows_.add(dataset.chunks[number].rows);
      bytes += slot.bytes;
    }
    total_bytes_ += bytes;
    typical_bytes_ = std::max(typical_bytes_, bytes / std::max<size_t>(dataset.chunks.size(), 1));
  }
  reading_ = reading;
  row_bytes_ = static_cast<double>(total_bytes_) / std::max<uint64_t>(rows_.total(), 1);
}

std::shared_ptr<ChunkCache> ChunkCache::create(std::vector<Dataset> datasets, Reading reading) {
  return {new ChunkCache(std::move(datasets), reading), [](ChunkCache* dropped) {
            if (!dropped->fork_.inherited()) delete dropped;
          }};
}

std::shared_ptr<ChunkCache> ChunkCache::create(std::vector<Size> chunks, Layout layout, Limits limits, Load load,
                                               Reading reading) {
  const std::shared_ptr<ChunkCache> cache = create({{std::move(chunks), std::move(layout), std::move(load)}}, reading);
  cache->set_limits(limits);
  return cache;
}

std::shared_ptr<ChunkSource> ChunkCache::part(std::shared_ptr<const ChunkCache> cache, size_t dataset) {
  return std::make_shared<CachePart>(cache, cache->firsts_.at(dataset), cache->datasets_.at(dataset).chunks.size());
}

ChunkCache::Limits ChunkCache::limits() const {
  std::lock_guard lock(mutex_);
  return limits_;
}

void ChunkCache::set_limits(Limits limits, std::vector<size_t> windows) {
  if (fork_.inherited()) return;
  Chunks evicted;
  std::lock_guard lock(mutex_);
  limits_ = limits;
  may_evict_ = true;
  if (windows.empty()) windows = {limits.fewest};
  windows.resize(windows_.size());
  for (size_t i = 0; i < windows.size(); ++i) windows_[i].fewest = windows[i];
  for (Slot& slot : slots_) slot.failure = nullptr;
  evict(evicted);
}

size_t ChunkCache::capacity() const {
  const Limits now = limits();
  return std::max<size_t>(now.fewest, now.bytes >= total_bytes_ ? slots_.size() : now.bytes / (typical_bytes_ + 1));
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
  ++windows_[slot.dataset->window].kept;
  may_evict_ = true;
}

// The caller drops the evicted chunks once it has unlocked.
void ChunkCache::evict(Chunks& evicted) const {
  if (!std::exchange(may_evict_, false)) return;
  for (auto use = uses_.begin(); bytes_ > limits_.bytes && use != uses_.end();) {
    Slot& slot = slots_[*use++];
    Window& window = windows_[slot.dataset->window];
    if (window.kept <= window.fewest) continue;
    --window.kept;
    bytes_ -= slot.bytes;
    uses_.erase(slot.use);
    evicted.push_back(std::move(slot.kept));
  }
}

std::shared_ptr<const Chunk> ChunkCache::load(size_t number, const Holds& holds,
                                              std::unique_lock<std::mutex>& lock) const {
  Slot& slot = slots_[number];
  slot.loading = true;
  lock.unlock();
  std::shared_ptr<const Chunk> chunk;
  const auto finish = [&](bool lasting_failure, bool even_if_unwanted = false) {
    lock.lock();
    // A load that failed long before anyone needed it may well succeed then.
    slot.failure = lasting_failure && (slot.wanted || even_if_unwanted) ? std::current_exception() : nullptr;
    slot.alive = chunk;
    slot.loading = slot.wanted = false;
    loaded_.notify_all();
  };
  try {
    chunk = slot.dataset->load(slot.number, holds);
  } catch (const DataError&) {
    finish(true, holds.is_ahead);  // Each of its other blocks would try again.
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
      slot.wanted |= !holds.is_ahead;
      if (++missing, !slot.loading) unclaimed = i;
    }
    if (missing == 0) {
      if (FilesRead* const files = FilesRead::current()) {
        for (const auto& chunk : held) {
          files->note_cached(chunk->bytes());
          if (reading_ == Reading::kInPlace) files->note(chunk->bytes());
        }
      }
      return evict(evicted);
    }
    holds.check();
    Timed timed(waiting_);
    if (unclaimed < numbers.size()) {
      note_use(numbers[unclaimed], held[unclaimed] = load(numbers[unclaimed], holds, lock));
    } else {
      loaded_.wait_for(lock, kCancelCheck);
    }
  }
}

void ChunkCache::notice_changes() const {
  Chunks open;
  {
    std::lock_guard lock(mutex_);
    for (Slot& slot : slots_) slot.failure = nullptr;
    for (const size_t number : uses_) open.push_back(slots_[number].kept);
  }
  for (const auto& chunk : open) chunk->bytes().notice_changes();
}

const Chunk& ChunkCache::chunk(size_t number, Holds& holds) const {
  hold({&number, 1}, holds);
  return *holds.chunks.back();
}

bool ChunkCache::are_scattered(std::span<const size_t> numbers, size_t rows) const {
  if (numbers.empty() || reading_ != Reading::kWholeChunk) return false;
  std::lock_guard lock(mutex_);
  const Window& window = windows_[slots_[numbers.front()].dataset->window];
  if (limits_.bytes >= total_bytes_ || numbers.size() <= window.fewest) return false;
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
    const Layout& layout = slots_[numbers[place]].dataset->layout;
    const Chunk* copy = holds.chunks.emplace_back(excerpt(wanted, layout, layout)).get();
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
