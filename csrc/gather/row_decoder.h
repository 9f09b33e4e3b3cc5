#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>

namespace pyloader {

// Turns a row's stored bytes into a tensor of bytes with three dimensions. Any number of threads may call it at once.
class RowDecoder {
 public:
  using Shape = std::array<int64_t, 3>;
  using Allocate = std::function<uint8_t*(const Shape&)>;

  virtual ~RowDecoder() = default;
  // Set if every row gives the same shape.
  virtual std::optional<Shape> fixed_shape() const = 0;
  // All that is random follows from `key`. Throws DataError for bytes that it cannot decode.
  virtual void decode(std::span<const uint8_t> bytes, uint64_t key, const Allocate& allocate) const = 0;
};

}  // namespace pyloader
