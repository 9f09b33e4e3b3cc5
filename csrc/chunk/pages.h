// Ranges of a file that cannot be mapped, in memory: it lies at a URL or on a network mount, or it is compressed.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

namespace pyloader {

struct OwnedBytes {
  std::span<const uint8_t> bytes;
  std::shared_ptr<void> owner;
};

// What keeps ranges that were read ahead in memory.
using Pins = std::vector<std::shared_ptr<const void>>;

class PageCache;

// A range stays for as long as it is pinned. Each is read once, however many threads want it.
class Pages {
 public:
  // Gives whole pages, checked. The last page may be short.
  using Read = std::function<OwnedBytes(uint64_t offset, uint64_t size, bool is_ahead)>;

  // `cache` keeps what copy() has to read.
  Pages(uint64_t size, uint64_t page_bytes, Read read, std::shared_ptr<PageCache> cache = nullptr);

  uint64_t size() const { return size_; }

  // False unless all of the range is here.
  bool try_copy(uint64_t offset, uint64_t size, uint8_t* target) const;
  void copy(uint64_t offset, uint64_t size, uint8_t* target) const;
  void read_ahead(uint64_t offset, uint64_t size, Pins& pins) const { pin(offset, size, true, pins); }

 private:
  friend class PageCache;
  struct Directory;
  struct Run;

  void pin(uint64_t offset, uint64_t size, bool is_ahead, Pins& pins) const;

  uint64_t size_, page_bytes_;
  Read read_;
  std::shared_ptr<PageCache> cache_;
  std::shared_ptr<Directory> directory_;
};

// Pins the pages that readers have missed, up to a bound. One that was used since its last turn gets another.
class PageCache {
 public:
  explicit PageCache(uint64_t bound) : bound_(bound) {}

 private:
  friend class Pages;

  void keep(std::shared_ptr<Pages::Run> run);

  const uint64_t bound_;
  std::mutex mutex_;
  std::list<std::shared_ptr<Pages::Run>> runs_;
  uint64_t bytes_ = 0;
};

}  // namespace pyloader
