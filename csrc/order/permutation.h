#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace pyloader {

// A keyed bijection of [0, size) that needs no table.
//
// A number is read as a cell of a near-square grid that covers the range. Feistel rounds shift its row by a hash of its
// column and its column by a hash of its row. The few results that fall outside the range are encrypted again.
class Permutation {
 public:
  // `size` is below 2^63.
  Permutation(uint64_t size, uint64_t key);

  uint64_t operator()(uint64_t value) const;

  uint64_t invert(uint64_t value) const;

  // operator() for many values, in place, and several times faster.
  void apply(std::span<uint64_t> values) const;

 private:
  static constexpr int kRounds = 8;

  uint64_t size_, height_, width_;
  std::array<uint64_t, kRounds> keys_;
};

}  // namespace pyloader
