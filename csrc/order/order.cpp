#include "order/order.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace pyloader {

Order::Follower Arrangement::follow(BlockVisitor visitor) const {
  struct Open {
    uint64_t first_turn, turns;
    std::shared_ptr<void> kept;
  };
  std::vector<std::vector<Open>> open(std::max<uint64_t>(lanes(), 1));
  return [this, visitor = std::move(visitor), open = std::move(open)](uint64_t position) mutable {
    std::vector<Open>& own = open[position & (open.size() - 1)];
    const uint64_t turn = position >> std::countr_zero(open.size());
    if (std::ranges::any_of(own, [&](const Open& one) { return turn - one.first_turn < one.turns; })) return;
    const Block block = block_at(position, visitor.run);
    std::erase_if(own, [&](const Open& one) { return one.first_turn + one.turns + visitor.reach <= turn; });
    std::vector<uint64_t> indices(block.rows);
    std::iota(indices.begin(), indices.end(), block.first_index);
    std::shared_ptr<void> kept = visitor.open(indices, block.variant);
    if (block.turns > 1) own.push_back({block.first_turn, block.turns, std::move(kept)});
  };
}

Arrangement::Block Arrangement::block_at(uint64_t position, uint64_t) const {
  uint64_t index = position, variant = 0;
  resolve({&index, 1}, {&variant, 1});
  return {position, 1, index, 1, variant};
}

Arrangement::Block StoredOrder::block_at(uint64_t position, uint64_t run) const {
  const uint64_t first = position - position % run, rows = std::min(run, size() - first);
  return {first, rows, first, rows};
}

}  // namespace pyloader
