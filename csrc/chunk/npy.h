// The header of a .npy file.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/delivery.h"

namespace pyloader {

struct NpyHeader {
  static constexpr uint64_t kPrefixBytes = 12;

  // The bytes before the data, from the file's first kPrefixBytes.
  static uint64_t size_of(std::string_view file);
  // From at least that many.
  explicit NpyHeader(std::string_view file);

  // Its code is not set, and its kind is 0 unless it is a plain number with the low byte first.
  DType dtype() const;
  uint64_t data_bytes() const;
  std::string text() const;  // For errors.

  uint64_t size;
  std::string descr;
  std::vector<int64_t> shape;
  bool is_fortran;
};

// From Fortran's order, in which the first index runs fastest.
void copy_transposed(const uint8_t* source, std::span<const int64_t> shape, size_t element_bytes, uint8_t* target);

}  // namespace pyloader
