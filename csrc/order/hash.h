// Keys for everything random. These functions are part of the stored format: saved states rely on them.
#pragma once

#include <cstdint>
#include <optional>

namespace pyloader {

// The SplitMix64 step: a bijection in which every input bit reaches every output bit.
constexpr uint64_t scramble(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// A key of its own for each (key, label) pair. Swapping the two, or trading one off against the other, changes it.
constexpr uint64_t derive(uint64_t key, uint64_t label) { return scramble(scramble(key) ^ label); }

// The key that seeds the random transforms of one occurrence of a sample.
constexpr uint64_t draw_key(uint64_t epoch_key, uint64_t index, std::optional<uint64_t> repeat) {
  constexpr uint64_t kLabel = uint64_t{1} << 32;  // Differs from the order's labels, and from the steps' numbers.
  const uint64_t key = derive(derive(epoch_key, kLabel), index);
  return repeat ? derive(derive(key, kLabel), *repeat) : key;
}

// That of one of a list's images, given the sample's.
constexpr uint64_t entry_key(uint64_t key, uint64_t entry) { return derive(derive(key, uint64_t{1} << 42), entry); }

}  // namespace pyloader
