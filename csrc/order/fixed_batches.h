#pragma once

#include <memory>

#include "order/order.h"
#include "order/schedule.h"

namespace pyloader {

struct Dealing {
  uint64_t batch_size = 1, rank = 0, world_size = 1;
  bool drop_last = false, pad_last = false;
};

// Cuts an order, from a starting position on, into steps, and deals each step to the ranks. Any step costs the same.
class FixedBatches final : public Schedule {
 public:
  FixedBatches(std::shared_ptr<const Order> order, Dealing dealing, uint64_t start, uint64_t epoch_key = 0);

  uint64_t steps() const override { return steps_; }
  uint64_t position_after(uint64_t steps) const override;
  const Order& order() const override { return *order_; }
  void place(uint64_t step, BatchIndices& batch) const override;

 private:
  uint64_t key() const override { return key_; }
  uint64_t begin_of(uint64_t step) const;
  void deal_in_runs(uint64_t begin, uint64_t count, BatchIndices& batch) const;
  void deal_by_lane(uint64_t begin, uint64_t count, BatchIndices& batch) const;
  // How far a whole step's shares are rotated among the ranks, so that each sees all the sources of a mix.
  uint64_t rotation(uint64_t begin, uint64_t modulus) const;
  void add_slice(uint64_t begin, uint64_t each, bool whole_step, std::vector<uint64_t>& positions) const;

  std::shared_ptr<const Order> order_;
  Dealing dealing_;
  uint64_t start_, key_, global_, steps_, last_begin_, end_;
};

}  // namespace pyloader
