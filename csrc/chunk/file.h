// Every system call that reading makes. Nothing here takes a lock, so a forked child can go on using it.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "common/buffer.h"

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
  File(const File&) = delete;
  ~File();

  const std::string& name() const { return name_.empty() ? path_ : name_; }
  uint64_t size() const { return size_; }

  // The whole file, or null if it is not mapped.
  const uint8_t* map() const { return map_; }

  // The range must lie inside the file.
  void read(uint64_t offset, size_t size, uint8_t* target) const;

  // Starts reading a range from storage, and does not wait for it.
  void announce(uint64_t offset, size_t size) const;

  // Whether it was written to, or its path leads elsewhere, since the last call. Throws if it has lost bytes.
  bool was_touched() const;

 private:
  std::string path_, name_;
  uint64_t size_, inode_;
  mutable std::atomic<int64_t> touched_;
  const uint8_t* map_ = nullptr;
  int descriptor_ = -1;
};

// A count that rises whenever this thread reads from storage, and not from the page cache.
uint64_t storage_reads();

// Appends all of a regular file to `target`.
void read_whole_file(const std::string& path, Buffer& target);

// Appends a range of it, if it has that.
bool read_part(const std::string& path, uint64_t offset, uint64_t size, Buffer& target);

}  // namespace pyloader
