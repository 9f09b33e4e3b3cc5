#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "order/boundaries.h"
#include "order/order.h"
#include "order/schedule.h"

namespace pyloader {

struct Budget {
  double total;  // The limit on a batch's number of rows times the size of its largest row.
  uint64_t max_rows, window;
  uint64_t batches = 0;  // The least number of batches in an epoch. Some are halved to reach it.
  uint64_t group = 1;    // How many of the order's lanes a window spans: a power of two.
};

// An epoch as a sequence of batches of similar-sized rows, or of rows of one bucket, for any ranks.
// A `place` counts rows along that sequence.
class BudgetPlan {
 public:
  static constexpr uint64_t kMostRows = UINT32_MAX;

  // `sizes` is by sample index. `key` is the epoch's key. `between` is called after each window, and may throw.
  BudgetPlan(
      std::shared_ptr<const Order> order, std::span<const double> sizes, Budget budget, bool shuffle, uint64_t key,
      const std::function<void()>& between = [] {});

  // The same for `buckets`, by sample index. `max_rows` is the batch size, and the window only says how far back a lane
  // is likely to go. With `drop_short`, the short batches come last, and a loop with `drop_last` ends before them.
  BudgetPlan(
      std::shared_ptr<const Order> order, std::span<const uint32_t> buckets, Budget budget, bool drop_short,
      uint64_t key, const std::function<void()>& between = [] {});

  // Without the short ones that are dropped.
  uint64_t kept_batches() const { return kept_; }
  const Boundaries& batches() const { return batches_; }
  // One past the furthest position of the order that lies before this place.
  uint64_t reach(uint64_t place) const { return place ? reach_[batches_.find(place - 1)] : 0; }

 private:
  friend class BudgetBatches;

  BudgetPlan(std::shared_ptr<const Order> order, const Budget& budget, uint64_t key);
  void append(std::span<const std::span<const uint32_t>> batches);

  std::shared_ptr<const Order> order_;
  uint64_t key_, kept_ = 0;
  uint64_t groups_, turns_;  // The groups of lanes, or 0 if there are no lanes; and the turns that a window spans.
  std::vector<uint32_t> positions_, reach_;  // Each place's position in the order; each batch's reach().
  Boundaries batches_;
};

// Deals the next batch to each rank. The last batches are cut so that every rank has one.
class BudgetBatches final : public Schedule {
 public:
  BudgetBatches(std::shared_ptr<const BudgetPlan> plan, uint64_t start, uint64_t rank, uint64_t world_size,
                bool drop_last);

  uint64_t steps() const override { return steps_; }
  uint64_t position_after(uint64_t steps) const override;
  const Order& order() const override { return *plan_->order_; }
  void place(uint64_t step, BatchIndices& batch) const override;
  uint64_t reach() const override { return plan_->turns_; }

 private:
  uint64_t key() const override { return plan_->key_; }
  // Where one of this loop's batches begins; for any later number, where the last one ends.
  uint64_t edge(uint64_t batch) const;
  void share_out(uint64_t begin, uint64_t end);  // Cuts these places into one batch a rank, if they suffice.

  std::shared_ptr<const BudgetPlan> plan_;
  uint64_t start_, rank_, world_size_, first_, uncut_, steps_;
  std::vector<uint64_t> cut_;  // The ends of the batches that follow the plan's own `uncut_` ones.
};

}  // namespace pyloader
