#include "order/budget.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "order/buckets.h"
#include "order/hash.h"

namespace pyloader {
namespace {

constexpr uint64_t kShuffleLabel = uint64_t{1} << 37;

using Run = std::span<const uint32_t>;  // A batch's positions.

uint64_t part_start(uint64_t count, uint64_t parts, uint64_t part) {
  return part * (count / parts) + std::min(part, count % parts);
}

uint64_t rows_within(const Budget& budget, double largest, uint64_t most) {
  most = std::min(most, budget.max_rows);
  if (most * largest <= budget.total) return most;
  auto rows = static_cast<uint64_t>(budget.total / largest);
  while (rows * largest > budget.total) --rows;
  if (rows == 0) throw std::invalid_argument("a row is larger than the budget");
  return rows;
}

// Sorts the positions, from the largest row down, and cuts them into batches.
std::vector<Run> cut_window(std::span<uint32_t> window, const Order& order, std::span<const double> sizes,
                            const Budget& budget) {
  std::vector<uint64_t> indices(window.begin(), window.end()), variants(window.size());
  order.resolve(indices, variants);
  if (std::ranges::max(indices) >= sizes.size()) throw std::invalid_argument("the sizes are not this order's");
  std::vector<std::pair<double, uint32_t>> rows(window.size());
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = {-sizes[indices[i]], window[i]};
  std::ranges::stable_sort(rows, {}, &std::pair<double, uint32_t>::first);
  for (size_t i = 0; i < rows.size(); ++i) window[i] = rows[i].second;
  std::vector<Run> batches;
  for (size_t first = 0; first < rows.size(); first += batches.back().size()) {
    batches.push_back(window.subspan(first, rows_within(budget, -rows[first].first, rows.size() - first)));
  }
  return batches;
}

// Halves batches, evenly spread, until there are `wanted`, or none has two rows.
void add_batches(std::vector<Run>& batches, uint64_t wanted) {
  while (batches.size() < wanted) {
    const uint64_t able = std::ranges::count_if(batches, [](Run batch) { return batch.size() > 1; });
    const uint64_t more = std::min(able, wanted - batches.size());
    if (more == 0) return;
    std::vector<Run> halved;
    for (uint64_t owed = 0; Run batch : batches) {
      if (batch.size() > 1 && (owed += more) >= able) {
        owed -= able;
        halved.push_back(batch.first(batch.size() / 2));
        batch = batch.subspan(batch.size() / 2);
      }
      halved.push_back(batch);
    }
    batches = std::move(halved);
  }
}

// Halves batches to even out the lanes. While all have a batch left, a rank keeps to the same lanes, and so chunks.
void even_out(std::vector<std::vector<Run>>& lanes, uint64_t wanted) {
  const uint64_t most = std::ranges::max_element(lanes, {}, &std::vector<Run>::size)->size();
  uint64_t total = 0;
  for (std::vector<Run>& lane : lanes) {
    add_batches(lane, std::min<uint64_t>(most, lane.size() + lane.size() / 4 + 1));
    total += lane.size();
  }
  for (uint64_t before = UINT64_MAX; total < wanted && total != before;) {
    const uint64_t each = (wanted - (before = total) + lanes.size() - 1) / lanes.size();
    for (std::vector<Run>& lane : lanes) {
      total -= lane.size();
      add_batches(lane, std::min(lane.size() + each, wanted - total));
      total += lane.size();
    }
  }
}

// A batch of each lane in turn.
std::vector<Run> in_turns(std::vector<std::vector<Run>> lanes) {
  std::vector<Run> batches;
  for (size_t turn = 0; !lanes.empty(); ++turn) {
    std::erase_if(lanes, [&](const std::vector<Run>& lane) { return turn == lane.size(); });
    for (const std::vector<Run>& lane : lanes) batches.push_back(lane[turn]);
  }
  return batches;
}

}  // namespace

BudgetPlan::BudgetPlan(std::shared_ptr<const Order> order, const Budget& budget, uint64_t key)
    : order_(std::move(order)), key_(key) {
  if (order_->size() > kMostRows || !budget.window || !budget.max_rows || !budget.group) {
    throw std::invalid_argument("the budget is out of range");
  }
  const uint64_t group = std::clamp<uint64_t>(order_->lanes(), 1, budget.group);
  groups_ = order_->lanes() / group, turns_ = budget.window / group + 1;
}

void BudgetPlan::append(std::span<const Run> batches) {
  positions_.reserve(order_->size());
  for (const Run batch : batches) {
    positions_.insert(positions_.end(), batch.begin(), batch.end());
    batches_.add(batch.size());
    reach_.push_back(std::max(reach_.empty() ? 0 : reach_.back(), std::ranges::max(batch) + 1));
  }
}

BudgetPlan::BudgetPlan(std::shared_ptr<const Order> order, std::span<const double> sizes, Budget budget, bool shuffle,
                       uint64_t key, const std::function<void()>& between)
    : BudgetPlan(std::move(order), budget, key) {
  // From here on, a group counts as one lane.
  const uint64_t size = order_->size(), count = std::max<uint64_t>(groups_, 1);
  std::vector<uint32_t> sorted(size);
  std::vector<std::vector<Run>> lanes(count);
  for (uint64_t lane = 0; lane < count; ++lane) {
    const auto own = std::span(sorted).subspan(part_start(size, count, lane), size / count + (lane < size % count));
    for (uint64_t turn = 0; turn < own.size(); ++turn) own[turn] = turn * count + lane;
    const uint64_t windows = own.empty() ? 0 : (own.size() - 1) / budget.window + 1;
    for (uint64_t number = 0; number < windows; ++number) {
      const uint64_t begin = part_start(own.size(), windows, number), end = part_start(own.size(), windows, number + 1);
      const std::vector<Run> batches = cut_window(own.subspan(begin, end - begin), *order_, sizes, budget);
      const Permutation mixed(batches.size(), derive(derive(key, kShuffleLabel), begin * count + lane));
      for (size_t i = 0; i < batches.size(); ++i) lanes[lane].push_back(batches[shuffle ? mixed(i) : i]);
      between();
    }
  }
  even_out(lanes, budget.batches);
  append(in_turns(std::move(lanes)));
  kept_ = batches_.runs();
}

BudgetPlan::BudgetPlan(std::shared_ptr<const Order> order, std::span<const uint32_t> buckets, Budget budget,
                       bool drop_short, uint64_t key, const std::function<void()>& between)
    : BudgetPlan(std::move(order), budget, key) {
  std::vector<std::vector<Run>> lanes(std::max<uint64_t>(groups_, 1));
  const std::vector<BucketBatch> made = cut_buckets(*order_, buckets, budget.max_rows, lanes.size(), between);
  std::vector<Run> dropped;
  for (const auto& [positions, time] : made) {
    (drop_short && positions.size() < budget.max_rows ? dropped : lanes[time % lanes.size()]).push_back(positions);
  }
  std::vector<Run> batches = in_turns(std::move(lanes));
  // The last step can then be cut for the ranks without borrowing from the step before it.
  if (const auto longest = std::ranges::max_element(batches.rbegin(), batches.rend(), {}, &Run::size);
      longest != batches.rend()) {
    std::rotate(longest.base() - 1, longest.base(), batches.end());
  }
  add_batches(batches, budget.batches);
  append(batches);
  kept_ = batches_.runs();
  append(dropped);
}

BudgetBatches::BudgetBatches(std::shared_ptr<const BudgetPlan> plan, uint64_t start, uint64_t rank, uint64_t world_size,
                             bool drop_last)
    : plan_(std::move(plan)), start_(start), rank_(rank), world_size_(world_size) {
  const Boundaries& all = plan_->batches();
  if (rank >= world_size || start > all.total()) throw std::invalid_argument("rank or starting place is out of range");
  first_ = start < all.total() ? all.find(start) : all.runs();
  uncut_ = std::max(drop_last ? plan_->kept_ : all.runs(), first_) - first_;
  steps_ = uncut_ / world_size;
  if (drop_last || uncut_ % world_size == 0) return;

  const uint64_t whole = steps_++ * world_size, end = all.total(), begin = edge(whole);
  // A last step with fewer rows than ranks borrows from the one before it, so that no rank needs a filler.
  const bool borrows = end - begin < world_size && whole && end - edge(whole - world_size) >= 2 * world_size;
  uncut_ = borrows ? whole - world_size : whole;
  if (borrows) share_out(edge(uncut_), end - world_size);
  share_out(borrows ? end - world_size : begin, end);
}

void BudgetBatches::share_out(uint64_t begin, uint64_t end) {
  const Boundaries& all = plan_->batches();
  std::vector<uint64_t> rows;
  for (uint64_t at = begin; at < end; at += rows.back()) {
    rows.push_back(std::min(all.start(all.find(at) + 1), end) - at);
  }
  std::vector<uint64_t> parts(rows.size(), 1);
  for (uint64_t i = 0, more = std::min(world_size_, end - begin) - rows.size(); more; i = (i + 1) % rows.size()) {
    if (parts[i] < rows[i]) ++parts[i], --more;
  }
  for (size_t i = 0; i < rows.size(); begin += rows[i++]) {
    for (uint64_t part = 1; part <= parts[i]; ++part) cut_.push_back(begin + part_start(rows[i], parts[i], part));
  }
}

uint64_t BudgetBatches::edge(uint64_t batch) const {
  batch = std::min(batch, uncut_ + cut_.size());
  return batch > uncut_ ? cut_[batch - uncut_ - 1] : std::max(start_, plan_->batches().start(first_ + batch));
}

uint64_t BudgetBatches::position_after(uint64_t steps) const {
  return steps >= steps_ ? plan_->batches().total() : edge(steps * world_size_);
}

void BudgetBatches::place(uint64_t step, BatchIndices& batch) const {
  if (step >= steps_) throw std::out_of_range("the epoch has no such step");
  const uint64_t first = step * world_size_, count = std::min(world_size_, uncut_ + cut_.size() - first);
  const std::vector<uint32_t>& positions = plan_->positions_;
  uint64_t number = first + rank_ % count;
  if (const uint64_t lanes = plan_->groups_) {
    std::vector<std::pair<uint64_t, uint64_t>> by_lane;
    for (uint64_t i = first; i < first + count; ++i) {
      by_lane.emplace_back(reverse_bits(positions[edge(i)] % lanes, lanes), i);
    }
    std::ranges::nth_element(by_lane, by_lane.begin() + rank_ % count);
    number = by_lane[rank_ % count].second;
  }
  batch.indices.assign(positions.begin() + edge(number), positions.begin() + edge(number + 1));
  batch.real = rank_ < count ? batch.indices.size() : 0;
}

}  // namespace pyloader
