#pragma once

#include <stdexcept>

namespace pyloader {

// Stored bytes are missing or wrong. Python sees CorruptDataError.
struct DataError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The system refused to read data that may well be sound. Python sees StorageError.
struct StorageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace pyloader
