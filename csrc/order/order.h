#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "order/permutation.h"

namespace pyloader {

// One epoch's map from position to sample. It knows nothing of ranks, threads or batches, and its answers never change.
class Order {
 public:
  explicit Order(uint64_t size, uint64_t lanes = 0) : size_(size), lanes_(lanes) {}
  virtual ~Order() = default;

  uint64_t size() const { return size_; }

  // For a windowed order, a power of two: positions that are equal modulo this lie close together in storage. Else 0.
  uint64_t lanes() const { return lanes_; }

  // Replaces each position by the index of its sample. Where what an index means depends on the epoch, as for packed
  // rows, it also sets that sample's entry in `variants`, which the caller has zeroed.
  virtual void resolve(std::span<uint64_t> positions, std::span<uint64_t> variants) const = 0;

  // Tells a sample's occurrences in an epoch apart: nothing for the first, and a different number for each repeat.
  virtual std::optional<uint64_t> repeat(uint64_t /*position*/) const { return std::nullopt; }

  // Whether its sources take turns in a pattern, which ranks that take turns too could fall into step with.
  virtual bool is_periodic() const { return false; }

 private:
  uint64_t size_, lanes_;
};

// An order that holds each sample once.
class Arrangement : public Order {
 public:
  using Order::Order;
  virtual uint64_t position_of(uint64_t index) const = 0;
};

class StoredOrder final : public Arrangement {
 public:
  using Arrangement::Arrangement;
  void resolve(std::span<uint64_t>, std::span<uint64_t>) const override {}
  uint64_t position_of(uint64_t index) const override { return index; }
};

class FullShuffle final : public Arrangement {
 public:
  FullShuffle(uint64_t size, uint64_t key) : Arrangement(size), permutation_(size, key) {}
  void resolve(std::span<uint64_t> positions, std::span<uint64_t>) const override { permutation_.apply(positions); }
  uint64_t position_of(uint64_t index) const override { return permutation_.invert(index); }

 private:
  Permutation permutation_;
};

// Maps `position % lanes` to its lane, and back. `lanes` is a power of two.
inline uint64_t reverse_bits(uint64_t value, uint64_t lanes) {
  uint64_t reversed = 0;
  for (; lanes > 1; lanes /= 2, value /= 2) reversed = 2 * reversed + value % 2;
  return reversed;
}

}  // namespace pyloader
