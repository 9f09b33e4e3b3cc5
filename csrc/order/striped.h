#pragma once

#include <cstdint>
#include <vector>

#include "order/boundaries.h"
#include "order/order.h"

namespace pyloader {

// How stored rows lie in chunks, and in how many blocks each chunk is read.
struct Blocks {
  Boundaries chunks;
  std::vector<uint64_t> counts;
  // Whether a chunk's last row reaches into the next chunk, which must be loaded whole.
  bool chained = false;
};

// A shuffle that reads a block at a time in each lane, and still mixes sorted rows. The rows are cut into a stripe for
// each lane, and consecutive positions take turns among the lanes. A lane visits the pieces of its stripe, a piece's
// blocks and a block's rows, each in a keyed order. If a stripe is a few whole chunks, its first and last stay in
// place, and since odd stripes are read backwards, two lanes that share a chunk need it at the same time.
class StripedShuffle final : public Arrangement {
 public:
  StripedShuffle(const Blocks& blocks, uint64_t lanes, uint64_t key);

  void resolve(std::span<uint64_t> positions, std::span<uint64_t> variants) const override;
  uint64_t position_of(uint64_t index) const override;

 private:
  // Consecutive rows of one stripe and one chunk. Its parts are those that lie in one block.
  struct Piece {
    uint64_t place;  // Of its first row, along the lane's way through its stripe.
    uint64_t first, rows, block_rows;
    uint64_t head, parts;  // The rows of its first part; and how many it has.
    uint64_t key, lane;
  };
  struct Lane {
    size_t first_piece, pieces;
    uint64_t turns;
    bool backwards;

    // From a turn to its place, and back.
    uint64_t flip(uint64_t turn) const { return backwards ? turns - 1 - turn : turn; }
  };
  struct Part {
    uint64_t place, first, rows, key;
  };

  Part part_at(const Lane& lane, uint64_t place) const;
  // The part that lies `number`-th in the piece, and is visited `visited`-th.
  static Part part_of(const Piece& piece, uint64_t number, uint64_t visited);
  Block block_at(uint64_t position, uint64_t run) const override;

  bool chained_;
  uint64_t first_serial_;  // No two lanes of any shuffles have the same serial number.
  uint64_t offset_;        // The row at which the first stripe begins.
  std::vector<Lane> lanes_;
  std::vector<Piece> pieces_;  // Stripe by stripe, in the order of their visits.
  Boundaries stored_;          // The same as they lie, from the offset on.
  std::vector<size_t> where_;  // For each of those, its place in `pieces_`.
};

}  // namespace pyloader
