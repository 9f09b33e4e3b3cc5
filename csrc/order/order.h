#pragma once

#include <cstdint>
#include <span>

#include "order/permutation.h"

namespace pyloader {

// One epoch's map from position to sample index. It knows nothing of ranks, threads or batches, and never changes.
class Order {
 public:
  explicit Order(uint64_t size) : size_(size) {}
  virtual ~Order() = default;

  uint64_t size() const { return size_; }

  // Replaces each position by the index of its sample.
  virtual void resolve(std::span<uint64_t> positions) const = 0;

 private:
  uint64_t size_;
};

class StoredOrder final : public Order {
 public:
  using Order::Order;
  void resolve(std::span<uint64_t>) const override {}
};

class FullShuffle final : public Order {
 public:
  FullShuffle(uint64_t size, uint64_t key) : Order(size), permutation_(size, key) {}
  void resolve(std::span<uint64_t> positions) const override { permutation_.apply(positions); }

 private:
  Permutation permutation_;
};

}  // namespace pyloader
