#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

#include "common/error.h"

namespace pyloader {

inline constexpr size_t kHugePageBytes = size_t{2} << 20;

// Asks for huge pages under a large allocation: filling it then takes one page fault in place of 512.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  if (size < kHugePageBytes) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data), page = address & ~uintptr_t{4095};
  madvise(reinterpret_cast<void*>(page), size + (address - page), MADV_HUGEPAGE);
#endif
}

// Growable bytes. Unlike a vector, it does not zero what it is about to overwrite.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Buffer&& other) noexcept { swap(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Buffer() { std::free(data_); }

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }
  size_t capacity() const { return capacity_; }
  void truncate(size_t size) { size_ = size; }

  void reserve(size_t capacity) {
    if (capacity <= capacity_) return;
    void* grown = std::realloc(data_, capacity);
    if (!grown) throw OutOfMemory(capacity);
    data_ = static_cast<uint8_t*>(grown);
    capacity_ = capacity;
    prefer_huge_pages(data_, capacity_);
  }

  // Adds `count` bytes and returns them, for the caller to fill.
  uint8_t* extend(size_t count) {
    if (count > capacity_ - size_ || !data_) reserve(std::max({size_ + count, 2 * capacity_, size_t{64}}));
    return data_ + std::exchange(size_, size_ + count);
  }

  void append(const void* source, size_t count) {
    if (count) std::memcpy(extend(count), source, count);
  }

  template <class T>
  void push(T value) {
    append(&value, sizeof value);
  }

 private:
  void swap(Buffer& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
  }

  uint8_t* data_ = nullptr;
  size_t size_ = 0, capacity_ = 0;
};

template <class T>
T load_unaligned(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

}  // namespace pyloader
