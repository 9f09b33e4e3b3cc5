#include "chunk/pages.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <stdexcept>

#include "common/cancellation.h"
#include "common/error.h"

namespace pyloader {
namespace {

constexpr uint64_t kRunOverhead = 1024;  // About what is kept beside a run's bytes.

}  // namespace

struct Pages::Directory {
  struct Entry {
    uint64_t begin, end;
    const uint8_t* data;  // Null while it is being read.
    Run* run;
  };

  // The first that ends past this offset.
  auto from(uint64_t offset) { return std::ranges::upper_bound(entries, offset, {}, &Entry::end); }

  std::mutex mutex;  // No run is dropped under it.
  std::condition_variable changed;
  std::vector<Entry> entries;  // In order, and apart.
  std::exception_ptr failure;  // The latest time that storage could not be reached.
};

// Pages that were read together. They leave the directory before their memory goes.
struct Pages::Run : std::enable_shared_from_this<Run> {
  explicit Run(std::shared_ptr<Directory> home) : directory(std::move(home)) {}
  ~Run() {
    std::lock_guard lock(directory->mutex);
    const auto entry = directory->from(begin);
    if (entry != directory->entries.end() && entry->run == this) directory->entries.erase(entry);
    directory->changed.notify_all();
  }

  const std::shared_ptr<Directory> directory;
  uint64_t begin = 0;
  OwnedBytes content;
  std::atomic<bool> used{false};
};

Pages::Pages(uint64_t size, uint64_t page_bytes, Read read, std::shared_ptr<PageCache> cache)
    : size_(size),
      page_bytes_(page_bytes),
      read_(std::move(read)),
      cache_(std::move(cache)),
      directory_(std::make_shared<Directory>()) {
  if (page_bytes == 0) throw std::invalid_argument("a page needs a size");
}

bool Pages::try_copy(uint64_t offset, uint64_t size, uint8_t* target) const {
  std::lock_guard lock(directory_->mutex);
  const uint64_t end = offset + size;
  for (auto entry = directory_->from(offset); offset < end; offset = entry++->end) {
    if (entry == directory_->entries.end() || entry->begin > offset || !entry->data) return false;
    const uint64_t count = std::min(end, entry->end) - offset;
    std::memcpy(std::exchange(target, target + count), entry->data + (offset - entry->begin), count);
    entry->run->used.store(true, std::memory_order_relaxed);
  }
  return true;
}

void Pages::copy(uint64_t offset, uint64_t size, uint8_t* target) const {
  if (try_copy(offset, size, target)) return;
  Pins pins;
  pin(offset, size, false, pins);
  try_copy(offset, size, target);
}

void Pages::pin(uint64_t offset, uint64_t size, bool is_ahead, Pins& pins) const {
  if (offset > size_ || size > size_ - offset) throw std::out_of_range("a range lies outside its file");
  const uint64_t end = std::min(size_, (offset + size + page_bytes_ - 1) / page_bytes_ * page_bytes_);
  for (offset -= offset % page_bytes_; size && offset < end;) {
    std::shared_ptr<Run> run = std::make_shared<Run>(directory_), found;
    std::unique_lock lock(directory_->mutex);
    const auto next = directory_->from(offset);
    const bool has_next = next != directory_->entries.end();
    if (has_next && next->begin <= offset) {
      if (next->data && (found = next->run->weak_from_this().lock())) {
        pins.push_back(found);
        offset = next->end;
      } else {  // It is on its way in or out.
        if (Cancellation::flag() && *Cancellation::flag()) throw Cancelled();
        const std::exception_ptr earlier = directory_->failure;
        directory_->changed.wait_for(lock, kCancelCheck);
        // Otherwise all who wait for this page would go through the same retries, one after another.
        if (directory_->failure != earlier) std::rethrow_exception(directory_->failure);
      }
      continue;
    }
    const uint64_t count = (has_next ? std::min(end, next->begin) : end) - offset;
    directory_->entries.insert(next, {run->begin = offset, offset + count, nullptr, run.get()});
    lock.unlock();
    try {
      run->content = read_(offset, count, is_ahead);
    } catch (const StorageError&) {
      lock.lock();
      directory_->failure = std::current_exception();
      throw;
    }
    if (run->content.bytes.size() != count) throw std::length_error("a range was not read whole");
    lock.lock();
    directory_->from(offset)->data = run->content.bytes.data();
    directory_->changed.notify_all();
    lock.unlock();
    pins.push_back(run);
    if (!is_ahead && cache_) cache_->keep(std::move(run));
    offset += count;
  }
}

void PageCache::keep(std::shared_ptr<Pages::Run> run) {
  std::list<std::shared_ptr<Pages::Run>> evicted;
  std::lock_guard lock(mutex_);
  bytes_ += runs_.emplace_back(std::move(run))->content.bytes.size() + kRunOverhead;
  for (size_t chances = runs_.size(); bytes_ > bound_ && runs_.size() > 1;) {
    const bool stays = chances && runs_.front()->used.exchange(false, std::memory_order_relaxed);
    stays ? --chances : bytes_ -= runs_.front()->content.bytes.size() + kRunOverhead;
    auto& to = stays ? runs_ : evicted;
    to.splice(to.end(), runs_, runs_.begin());
  }
}

}  // namespace pyloader
