#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "chunk/file.h"
#include "chunk/pages.h"
#include "common/buffer.h"
#include "common/prefetch.h"

namespace pyloader {

// Throws unless these bytes, from this offset of a file, have this checksum.
void check_bytes(const std::string& file, uint64_t offset, std::span<const uint8_t> bytes, uint32_t checksum);

// The bytes of a chunk: in a file, in memory, in pages, or spliced from other chunks'. Each block of a file is checked
// when it is first touched. Callers keep their ranges in bounds. Any number of threads may read at once.
class Bytes : public std::enable_shared_from_this<Bytes> {
 public:
  using Files = std::vector<std::shared_ptr<const File>>;

  // Memory that someone else keeps alive, which may lie in the maps of these files. Offsets are addresses.
  explicit Bytes(std::string name, Files mapped = {});

  // `checksums` has one entry for each block of the file's first `covered` bytes, or none to read unchecked.
  Bytes(std::unique_ptr<File> file, uint64_t covered, int block_bits, std::vector<uint32_t> checksums);

  Bytes(std::string name, std::shared_ptr<const Pages> pages);

  struct Stretch {
    const Bytes* bytes;
    uint64_t offset;
    uint64_t end;  // In the spliced bytes.
  };

  // Stretches of others, which someone else keeps alive, end to end. They are read only when these are.
  Bytes(std::string name, std::vector<Stretch> stretches);

  const std::string& name() const { return file_ ? file_->name() : name_; }

  // The range where it lies, checked; or null if it can only be had through copy().
  const uint8_t* view(uint64_t offset, size_t size) const {
    if (!addressable_) return nullptr;
    check(offset, size);
    return reinterpret_cast<const uint8_t*>(base_ + offset);
  }

  void copy(uint64_t offset, size_t size, void* target) const {
    if (size == 0) return;
    check(offset, size);
    if (addressable_) {
      std::memcpy(target, reinterpret_cast<const void*>(base_ + offset), size);
    } else {
      read(offset, size, static_cast<uint8_t*>(target));
    }
  }

  // Gives each bit a byte.
  void unpack_bits(uint64_t first_bit, uint64_t count, uint8_t* target, Buffer& scratch) const;

  template <class T>
  T load(uint64_t offset) const {
    T value;
    copy(offset, sizeof value, &value);
    return value;
  }

  // Memory at large. Threads may outlive the destructors that run at exit, so it has none.
  static const Bytes& memory() {
    static const Bytes& all = *new Bytes("memory");
    return all;
  }

  // For prefetching alone, which is harmless at any address.
  uintptr_t address(uint64_t offset) const { return base_ + offset; }

  // All of a short range, or the start of a long one. Lengths that vary would mispredict a loop.
  [[gnu::always_inline]] void prefetch(uint64_t offset, uint64_t size) const {
    prefetch_line(address(offset));
    if (size <= 8) return;
    for (uint64_t line = 1; line <= 4; ++line) prefetch_line(address(offset) + std::min(line * kLineBytes, size - 1));
  }

  // Has storage start on what reading this range will touch.
  void announce(uint64_t offset, uint64_t size) const;

  // Brings a range into memory and checks it. If it is not mapped, `pins` keeps it there.
  void read_ahead(uint64_t offset, uint64_t size, Pins& pins) const;

  // These are about the files that the bytes lie in, not counting those behind stretches.
  bool has_files() const { return file_ || !mapped_.empty(); }
  bool on_network_mount() const { return (file_ ? *file_ : *mapped_.front()).on_network_mount(); }
  bool is_lost() const { return file_ ? file_->is_lost() : std::ranges::any_of(mapped_, &File::is_lost); }
  void throw_if_lost() const;
  // Asks the system whether one may have changed. If so, it forgets which blocks were checked, and returns true.
  bool notice_changes() const;

  // The flags say only that bytes were found sound, and publish nothing, so every access is relaxed.
  // Two threads may check one block at the same time; that costs less than making one wait.
  void check(uint64_t offset, size_t size) const {
    if (unchecked_.load(std::memory_order_relaxed) == 0 || size == 0) return;
    for (uint64_t block = offset >> block_bits_, last = (offset + size - 1) >> block_bits_; block <= last; ++block) {
      if (!is_checked(block)) check_block(block);
    }
  }

 private:
  bool is_checked(uint64_t block) const {
    return checked_[block / 64].load(std::memory_order_relaxed) >> (block % 64) & 1;
  }
  void check_block(uint64_t block) const;
  void check_block(uint64_t block, const uint8_t* content) const;
  OwnedBytes read_blocks(uint64_t offset, uint64_t size) const;
  void read(uint64_t offset, size_t size, uint8_t* target) const;
  // Calls `visit(stretch, offset in it, size)` for those that a range lies in.
  template <class Visit>
  void for_each_stretch(uint64_t offset, uint64_t size, Visit visit) const;

  uintptr_t base_ = 0;
  bool addressable_ = true;
  int block_bits_ = 0;
  mutable std::atomic<uint64_t> unchecked_{0};
  mutable std::vector<std::atomic<uint64_t>> checked_;
  std::vector<uint32_t> checksums_;
  uint64_t covered_ = 0;
  std::unique_ptr<File> file_;
  std::shared_ptr<const Pages> pages_;  // Of a file that is not mapped, they have only what was read ahead.
  Files mapped_;
  std::vector<Stretch> stretches_;
  std::string name_;
};

}  // namespace pyloader
