#include "order/permutation.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "order/hash.h"

namespace pyloader {
namespace {

// Rounds on a smaller grid mix too slowly to give every arrangement of a tiny range the same chance.
constexpr uint64_t kSmallestSide = 16;

uint64_t ceil_sqrt(uint64_t n) {
  auto root = static_cast<uint64_t>(std::sqrt(static_cast<double>(n)));
  while (root * root > n) --root;
  while (root * root < n) ++root;
  return root;
}

// Makes `value` (value + hash(other, key)) mod modulus, for value < modulus < 2^32. A word is a number or a vector.
template <class Word>
[[gnu::always_inline]] inline void shift(Word& value, const Word& other, uint64_t key, uint64_t modulus) {
  Word hash = (other ^ key) * 0xbf58476d1ce4e5b9;
  hash = (hash ^ (hash >> 32)) * 0x94d049bb133111eb;
  const Word sum = value + (((hash >> 32) * modulus) >> 32), wrapped = sum - modulus;
  value = sum < wrapped ? sum : wrapped;
}

// One cell's rounds form a chain of dependent multiplications, so a group of chains runs side by side.
constexpr size_t kGroup = 16;

template <class Word>
struct Cells {
  static constexpr size_t kWords = kGroup * sizeof(uint64_t) / sizeof(Word);
  Word rows[kWords], columns[kWords];

  [[gnu::always_inline]] void mix(uint64_t height, uint64_t width, std::span<const uint64_t> keys) {
    for (size_t round = 0; round < keys.size(); round += 2) {
      for (size_t i = 0; i < kWords; ++i) shift(rows[i], columns[i], keys[round], height);
      for (size_t i = 0; i < kWords; ++i) shift(columns[i], rows[i], keys[round + 1], width);
    }
  }
};

#if defined(__x86_64__)
// No earlier vector instruction multiplies 64-bit numbers. Wider vectors would lower some processors' clocks.
__attribute__((target("avx512dq,avx512vl"))) void mix_avx512(Cells<uint64_t>& cells, uint64_t height, uint64_t width,
                                                             std::span<const uint64_t> keys) {
  using Vector = uint64_t __attribute__((vector_size(32)));
  Cells<Vector> vectors;
  std::memcpy(&vectors, &cells, sizeof cells);
  vectors.mix(height, width, keys);
  std::memcpy(&cells, &vectors, sizeof cells);
}
#endif

void mix(Cells<uint64_t>& cells, uint64_t height, uint64_t width, std::span<const uint64_t> keys) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return mix_avx512(cells, height, width, keys);
  }
#endif
  cells.mix(height, width, keys);
}

}  // namespace

Permutation::Permutation(uint64_t size, uint64_t key)
    : size_(size),
      height_(std::max(kSmallestSide, ceil_sqrt(size))),
      width_(std::max(kSmallestSide, (size + height_ - 1) / height_)) {
  for (int round = 0; round < kRounds; ++round) keys_[round] = derive(key, round);
}

uint64_t Permutation::operator()(uint64_t value) const {
  uint64_t row = value / width_, column = value % width_;
  do {
    for (int round = 0; round < kRounds; round += 2) {
      shift(row, column, keys_[round], height_);
      shift(column, row, keys_[round + 1], width_);
    }
    value = row * width_ + column;
  } while (value >= size_);
  return value;
}

uint64_t Permutation::invert(uint64_t value) const {
  const auto shift_back = [](uint64_t& shifted, uint64_t other, uint64_t key, uint64_t modulus) {
    uint64_t by = 0;
    shift(by, other, key, modulus);
    shifted = (shifted + modulus - by) % modulus;
  };
  uint64_t row = value / width_, column = value % width_;
  do {
    for (int round = kRounds - 2; round >= 0; round -= 2) {
      shift_back(column, row, keys_[round + 1], width_);
      shift_back(row, column, keys_[round], height_);
    }
    value = row * width_ + column;
  } while (value >= size_);
  return value;
}

void Permutation::apply(std::span<uint64_t> values) const {
  const uint64_t width = width_;
  for (; values.size() >= kGroup; values = values.subspan(kGroup)) {
    Cells<uint64_t> cells;
    for (size_t i = 0; i < kGroup; ++i) cells.rows[i] = values[i] / width, cells.columns[i] = values[i] % width;
    mix(cells, height_, width, keys_);
    for (size_t i = 0; i < kGroup; ++i) {
      const uint64_t value = cells.rows[i] * width + cells.columns[i];
      values[i] = value < size_ ? value : (*this)(value);
    }
  }
  for (uint64_t& value : values) value = (*this)(value);
}

}  // namespace pyloader
