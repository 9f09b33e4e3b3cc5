// Every system call that reading makes. Nothing here takes a lock, so a forked child can go on using it.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "chunk/guarded_map.h"
#include "common/buffer.h"
#include "common/descriptor.h"

namespace pyloader {

enum class Access {
  kAuto,   // Map, except on network mounts.
  kMap,    // Map while the process's budget of maps lasts, then use pread.
  kPread,  // Keep the descriptor while the budget of descriptors lasts, then open the file for each read.
};

class File {
 public:
  // Throws unless `path` is a regular file of exactly `size` bytes. Errors call it by `name`, if there is one.
  File(std::string path, uint64_t size, Access access, std::string name = {});
  // Another program's file, which is always mapped. It has no checksums, so any write to it loses it.
  explicit File(std::string path);
  File(const File&) = delete;
  ~File();

  const std::string& name() const { return name_.empty() ? path_ : name_; }
  uint64_t size() const { return size_; }

  bool on_network_mount() const { return on_network_mount_; }

  // The whole file, or null if it is not mapped. What is read there counts only if the file is not lost afterwards.
  const uint8_t* map() const { return map_ ? map_->data() : nullptr; }

  // The range must lie inside the file.
  void read(uint64_t offset, size_t size, uint8_t* target) const;

  // Starts reading a range from storage, and does not wait for it.
  void announce(uint64_t offset, size_t size) const;

  // Asks the system whether it was written to, or its path leads elsewhere, since the last call.
  bool was_touched() const;

  // Whether its content is known to be gone, for good. It makes no system call.
  bool is_lost() const {
    if (map_ && !map_->is_intact()) lost_.store(true, std::memory_order_relaxed);
    return lost_.load(std::memory_order_relaxed);
  }
  void throw_if_lost() const;

 private:
  Descriptor open();
  void try_to_map(int descriptor);

  std::unique_ptr<GuardedMap> map_;
  mutable std::atomic<bool> lost_{false};
  bool is_foreign_ = false, on_network_mount_ = false;
  int descriptor_ = -1;
  std::string path_, name_;
  uint64_t size_ = 0, inode_ = 0;
  mutable std::atomic<int64_t> touched_{0};
};

// A regular file that is read once, with no map.
class OpenFile {
 public:
  explicit OpenFile(std::string path);

  uint64_t size() const { return size_; }
  void read(uint64_t offset, size_t size, uint8_t* target) const;
  // It differs between files, and changes with a write.
  uint64_t stamp() const;

 private:
  std::string path_;
  Descriptor file_;
  uint64_t size_;
};

// A count that rises whenever this thread reads from storage, and not from the page cache.
uint64_t storage_reads();

// Has storage read just this part of a map, and waits for it.
void fault_in(std::span<const uint8_t> mapped);

// Starts reading a range of a file from storage.
void announce_part(const std::string& path, uint64_t offset, uint64_t size);

// Appends all of a regular file to `target`.
void read_whole_file(const std::string& path, Buffer& target);

// Appends a range of it, if it has that.
bool read_part(const std::string& path, uint64_t offset, uint64_t size, Buffer& target);

}  // namespace pyloader
