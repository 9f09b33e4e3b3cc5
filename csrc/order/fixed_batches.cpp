#include "order/fixed_batches.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <stdexcept>

#include "order/hash.h"

namespace pyloader {

FixedBatches::FixedBatches(std::shared_ptr<const Order> order, Dealing dealing, uint64_t start, uint64_t epoch_key)
    : order_(std::move(order)), dealing_(dealing), start_(start), key_(epoch_key) {
  if (dealing.batch_size == 0 || dealing.rank >= dealing.world_size || start > order_->size() ||
      __builtin_mul_overflow(dealing.batch_size, dealing.world_size, &global_)) {
    throw std::invalid_argument("batch size, rank, world size or starting position is out of range");
  }
  const uint64_t left = order_->size() - start, rest = left % global_;
  const bool short_step = rest != 0 && !dealing.drop_last;
  steps_ = left / global_ + short_step;
  end_ = short_step ? order_->size() : order_->size() - rest;
  last_begin_ = steps_ ? start + (steps_ - 1) * global_ : start;
  // A last step with fewer samples than ranks borrows from the one before it, so that no rank needs a filler.
  if (short_step && rest < dealing.world_size && steps_ > 1 && dealing.batch_size > 1 && !dealing.pad_last) {
    last_begin_ = end_ - dealing.world_size;
  }
}

uint64_t FixedBatches::begin_of(uint64_t step) const {
  if (step >= steps_) return end_;
  return step + 1 == steps_ ? last_begin_ : start_ + step * global_;
}

uint64_t FixedBatches::position_after(uint64_t steps) const {
  return steps >= steps_ ? order_->size() : begin_of(steps);
}

uint64_t FixedBatches::rotation(uint64_t begin, uint64_t modulus) const {
  return order_->is_periodic() ? derive(derive(key_, uint64_t{1} << 33), begin) % modulus : 0;
}

void FixedBatches::deal_in_runs(uint64_t begin, uint64_t count, BatchIndices& batch) const {
  const uint64_t rank =
      (dealing_.rank + (count == global_ ? rotation(begin, dealing_.world_size) : 0)) % dealing_.world_size;
  const uint64_t each = count / dealing_.world_size, extra = count % dealing_.world_size;
  batch.real = each + (rank < extra);
  batch.indices.resize(batch.real);
  std::iota(batch.indices.begin(), batch.indices.end(), begin + rank * each + std::min(rank, extra));
  if (batch.real == 0) batch.indices.push_back(begin + rank % count);
}

// Sorts the next `each * world_size` positions by lane, and appends this rank's slice of `each`.
void FixedBatches::add_slice(uint64_t begin, uint64_t each, bool whole_step, std::vector<uint64_t>& positions) const {
  // Fewer positions than lanes differ in their low bits, which alone decide their order.
  const uint64_t count = each * dealing_.world_size, lanes = std::min(order_->lanes(), std::bit_ceil(count));
  const int bits = std::countr_zero(lanes);
  uint64_t skip = each * dealing_.rank;
  for (uint64_t lane = 0; each > 0; ++lane) {
    const uint64_t first = (reverse_bits(lane, lanes) - begin) & (lanes - 1),
                   held = (count + lanes - 1 - first) >> bits;
    const bool shared = skip < held && (skip > 0 || each < held);
    const uint64_t shift = shared && whole_step ? rotation(begin, held) : 0;
    for (uint64_t turn = skip; turn < held && each > 0; ++turn, --each)
      positions.push_back(begin + first + (turn + shift - (turn + shift < held ? 0 : held)) * lanes);
    skip -= std::min(skip, held);
  }
}

// A rank keeps to the same few lanes from step to step, and so to the same few chunks.
void FixedBatches::deal_by_lane(uint64_t begin, uint64_t count, BatchIndices& batch) const {
  const uint64_t extra = count % dealing_.world_size, end = begin + count, lanes = order_->lanes();
  batch.indices.clear();
  add_slice(begin, count / dealing_.world_size, count == global_, batch.indices);
  if (extra) add_slice(end - extra, 1, false, batch.indices);
  batch.real = batch.indices.size() - (extra && batch.indices.back() >= end);
  if (batch.real == 0) {
    uint64_t& filler = batch.indices.back();
    const uint64_t back = ((filler - end) / lanes + 1) * lanes;
    filler = filler >= back ? filler - back : filler % end;  // The latest sample of the same lane, if it has any.
  } else {
    batch.indices.resize(batch.real);
  }
}

void FixedBatches::place(uint64_t step, BatchIndices& batch) const {
  if (step >= steps_) throw std::out_of_range("the epoch has no such step");
  const uint64_t begin = begin_of(step), count = begin_of(step + 1) - begin;
  order_->lanes() ? deal_by_lane(begin, count, batch) : deal_in_runs(begin, count, batch);
  if (dealing_.pad_last) {
    for (size_t i = 0; batch.indices.size() < dealing_.batch_size; ++i) batch.indices.push_back(batch.indices[i]);
  }
}

}  // namespace pyloader
