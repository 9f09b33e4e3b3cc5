#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "order/permutation.h"

namespace pyloader {

// Is told of the blocks that a loop comes to. A block is samples that lie together, and that one lane reads in a row.
struct BlockVisitor {
  // It may change the indices. What it returns is kept until the lane has left the block.
  std::function<std::shared_ptr<void>(std::vector<uint64_t>& indices, uint64_t variant)> open;
  uint64_t reach = 0;  // How many turns a lane may go back, as under a budget.
  uint64_t run = 1;    // The rows of a block, if they are not shuffled.

  // The same visitor, for an order whose indices must first go through `map`.
  template <class Map>
  BlockVisitor through(Map map) const {
    const auto mapped = [open = open, map](std::vector<uint64_t>& indices, uint64_t variant) {
      for (uint64_t& index : indices) index = map(index);
      return open(indices, variant);
    };
    return {mapped, reach, run};
  }
};

// One epoch's map from position to sample. It knows nothing of ranks, threads or batches, and its answers never change.
class Order {
 public:
  // Takes a rank's positions, as its loop does. It must not outlive the order.
  using Follower = std::function<void(uint64_t position)>;

  explicit Order(uint64_t size, uint64_t lanes = 0) : size_(size), lanes_(lanes) {}
  virtual ~Order() = default;

  uint64_t size() const { return size_; }

  // A power of two: positions that are equal modulo this lie close together in storage. 0 if the order has no lanes.
  uint64_t lanes() const { return lanes_; }

  // Replaces each position by the index of its sample. Where what an index means depends on the epoch, as for packed
  // rows, it also sets that sample's entry in `variants`, which the caller has zeroed.
  virtual void resolve(std::span<uint64_t> positions, std::span<uint64_t> variants) const = 0;

  // The follower has the visitor open each position's block, unless that is open already.
  virtual Follower follow(BlockVisitor visitor) const = 0;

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
  Follower follow(BlockVisitor visitor) const override;

 protected:
  struct Block {
    uint64_t first_turn, turns;  // When its lane reads it.
    uint64_t first_index, rows;
    uint64_t variant = 0;
  };
  // By default a sample is a block by itself.
  virtual Block block_at(uint64_t position, uint64_t run) const;
};

class StoredOrder final : public Arrangement {
 public:
  using Arrangement::Arrangement;
  void resolve(std::span<uint64_t>, std::span<uint64_t>) const override {}
  uint64_t position_of(uint64_t index) const override { return index; }

 private:
  Block block_at(uint64_t position, uint64_t run) const override;
};

class FullShuffle final : public Arrangement {
 public:
  FullShuffle(uint64_t size, uint64_t key) : Arrangement(size), permutation_(size, key) {}
  void resolve(std::span<uint64_t> positions, std::span<uint64_t>) const override { permutation_.apply(positions); }
  uint64_t position_of(uint64_t index) const override { return permutation_.invert(index); }

 private:
  Permutation permutation_;
};

// Maps `position % lanes` to its lane, and back. `lanes` is a power of two, up to 2^16.
inline uint64_t reverse_bits(uint64_t value, uint64_t lanes) {
  value = (value & 0x5555) << 1 | (value >> 1 & 0x5555);
  value = (value & 0x3333) << 2 | (value >> 2 & 0x3333);
  value = (value & 0x0f0f) << 4 | (value >> 4 & 0x0f0f);
  return ((value & 0xff) << 8 | value >> 8) * lanes >> 16;
}

}  // namespace pyloader
