#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <cstdint>
#include <string>
#include <system_error>

#include "common/descriptor.h"
#include "common/error.h"

namespace pyloader {

// Returns the result of a system call, or throws if it failed.
inline int or_throw(int result) {
  if (result >= 0) return result;
  throw StorageError("no memory can be shared with the workers: " + std::generic_category().message(errno));
}

// Maps a part of a file, shared and writable. The mapping stays valid after the descriptor is closed.
struct Mapping {
  Mapping(const Descriptor& file, uint64_t offset, size_t bytes)
      : data(static_cast<uint8_t*>(
            mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), static_cast<off_t>(offset)))),
        size(bytes) {
    if (data == MAP_FAILED) or_throw(-1);
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(data, size); }

  uint8_t* const data;
  const size_t size;
};

}  // namespace pyloader
