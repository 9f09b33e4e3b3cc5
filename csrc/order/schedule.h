#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "order/order.h"

namespace pyloader {

struct Dealing {
  uint64_t batch_size = 1, rank = 0, world_size = 1;
  bool drop_last = false, pad_last = false;
};

// One rank's samples for one step. Fillers repeat other samples, and come last.
struct Hand {
  std::vector<uint64_t> indices, variants;
  size_t real = 0;
};

// Cuts an order, from a starting position on, into steps, and deals each step to the ranks. Any step costs the same.
class Schedule {
 public:
  Schedule(std::shared_ptr<const Order> order, Dealing dealing, uint64_t start);

  uint64_t steps() const { return steps_; }

  // The first position that is left once all ranks have taken `steps` steps; the order's size after the last.
  uint64_t position_after(uint64_t steps) const;

  void deal(uint64_t step, Hand& hand) const;

 private:
  uint64_t begin_of(uint64_t step) const;
  void deal_in_runs(uint64_t begin, uint64_t count, Hand& hand) const;
  void deal_by_lane(uint64_t begin, uint64_t count, Hand& hand) const;
  void add_slice(uint64_t begin, uint64_t each, std::vector<uint64_t>& positions) const;

  std::shared_ptr<const Order> order_;
  Dealing dealing_;
  uint64_t start_, global_, steps_, last_begin_, end_;
};

}  // namespace pyloader
