#include "order/permutation.h"

#include <algorithm>
#include <cmath>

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

// (value + hash(other, key)) mod modulus, for value < modulus < 2^32.
inline uint64_t shift(uint64_t value, uint64_t other, uint64_t key, uint64_t modulus) {
  uint64_t hash = (other ^ key) * 0xbf58476d1ce4e5b9;
  hash = (hash ^ (hash >> 32)) * 0x94d049bb133111eb;
  const uint64_t sum = value + (((hash >> 32) * modulus) >> 32);
  return std::min(sum, sum - modulus);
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
      row = shift(row, column, keys_[round], height_);
      column = shift(column, row, keys_[round + 1], width_);
    }
    value = row * width_ + column;
  } while (value >= size_);
  return value;
}

void Permutation::apply(std::span<uint64_t> values) const {
  // One value's rounds form a chain of dependent multiplications, so run a group of chains side by side.
  constexpr size_t kGroup = 16;
  const uint64_t height = height_, width = width_;
  for (; values.size() >= kGroup; values = values.subspan(kGroup)) {
    uint64_t rows[kGroup], columns[kGroup];
    for (size_t i = 0; i < kGroup; ++i) rows[i] = values[i] / width, columns[i] = values[i] % width;
    for (int round = 0; round < kRounds; round += 2) {
      for (size_t i = 0; i < kGroup; ++i) rows[i] = shift(rows[i], columns[i], keys_[round], height);
      for (size_t i = 0; i < kGroup; ++i) columns[i] = shift(columns[i], rows[i], keys_[round + 1], width);
    }
    for (size_t i = 0; i < kGroup; ++i) {
      const uint64_t value = rows[i] * width + columns[i];
      values[i] = value < size_ ? value : (*this)(value);
    }
  }
  for (uint64_t& value : values) value = (*this)(value);
}

}  // namespace pyloader
