#pragma once

#include <cstdio>
#include <new>
#include <stdexcept>

namespace pyloader {

// Stored bytes are missing or wrong. Python sees CorruptDataError.
struct DataError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A value is valid, but a transform cannot take it. Python sees TransformError.
struct StepError : DataError {
  using DataError::DataError;
};

// A file that one row names is missing or wrong, and a source found that out while it located many rows.
struct RowError : DataError {
  using DataError::DataError;
};

// The system refused to read data that may well be valid. Python sees StorageError.
struct StorageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(size_t bytes) {
    std::snprintf(message_, sizeof message_,
                  "the host is out of memory: it has no room for %zu bytes more. When loading, lower batch_size, depth "
                  "or ahead_bytes",
                  bytes);
  }
  const char* what() const noexcept override { return message_; }

 private:
  char message_[160];
};

}  // namespace pyloader
