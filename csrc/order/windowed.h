#pragma once

#include <cstdint>
#include <vector>

#include "order/boundaries.h"
#include "order/order.h"

namespace pyloader {

// Chunks laid end to end, in their stored order for the key 0, else shuffled by the key.
struct Tape {
  Tape(const Boundaries& stored, uint64_t key);

  std::vector<size_t> chunks;
  Boundaries items;
};

// A shuffle that reads a few chunks at a time. The rows lie on a Tape, shuffled within each chunk. The tape is cut into
// lanes, and consecutive positions take turns among them. Odd lanes run backwards, so that two lanes that share a
// chunk need it at the same time.
class WindowedShuffle final : public Arrangement {
 public:
  // The chunks hold `items` each. With a `pack_length`, those are tokens, and a row is that many of them on the tape.
  WindowedShuffle(const Boundaries& items, uint64_t pack_length, uint64_t lanes, uint64_t key);

  void resolve(std::span<uint64_t> positions, std::span<uint64_t> variants) const override;
  uint64_t position_of(uint64_t index) const override;

 private:
  Permutation shuffle_within(size_t place) const;
  uint64_t row_at(uint64_t position) const;  // On the tape.
  Block block_at(uint64_t position, uint64_t run) const override;

  uint64_t key_, tape_key_;
  bool packed_;
  std::vector<size_t> chunks_, places_;  // The chunk at each place on the tape, and the other way round.
  std::vector<uint64_t> first_index_;    // Of each chunk on the tape.
  Boundaries stored_, rows_, lane_rows_;
};

}  // namespace pyloader
