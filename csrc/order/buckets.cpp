#include "order/buckets.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <unordered_map>
#include <utility>

namespace pyloader {
namespace {

using Positions = std::vector<uint32_t>;

constexpr uint64_t kPieceRows = 1 << 16;

class BucketCutter {
 public:
  BucketCutter(const Order& order, std::span<const uint32_t> buckets, uint64_t batch_size,
               const std::function<void()>& between)
      : bucket_of_(buckets), size_(batch_size), between_(between), indices_(order.size()), draws_(buckets.size()) {
    if (!buckets.empty()) buckets_.resize(uint64_t{std::ranges::max(buckets)} + 1);
    std::iota(indices_.begin(), indices_.end(), 0);
    for (uint64_t first = 0; first < indices_.size(); first += kPieceRows) {
      const auto piece = std::span(indices_).subspan(first, std::min(kPieceRows, indices_.size() - first));
      std::vector<uint64_t> variants(piece.size());
      order.resolve(piece, variants);
      for (const uint64_t index : piece) {
        if (index >= buckets.size()) throw std::invalid_argument("the buckets are not this order's");
        ++buckets_[buckets[index]].rows;
        if (++draws_[index] > 1 && latest_.empty()) latest_.resize(buckets.size());
      }
      between_();
    }
  }

  std::vector<BucketBatch> cut(uint64_t lanes) && {
    Positions pooled;
    for (uint64_t lane = 0; lane < lanes; ++lane) {
      for (uint64_t position = lane; position < indices_.size(); position += lanes) add(position);
      for (const uint32_t number : std::exchange(begun_, {})) take_open(buckets_[number], pooled);
    }
    std::ranges::sort(pooled);
    for (const uint32_t position : pooled) add(position);
    for (const uint32_t number : begun_) finish(buckets_[number]);
    std::ranges::sort(made_, {}, &BucketBatch::time);
    return std::move(made_);
  }

 private:
  struct Bucket {
    std::vector<Positions> open;  // Each has only rows that the one before it has too, so they fill up in turn.
    std::vector<uint32_t> full;   // Places in `made_`.
    uint32_t rows = 0, first_open = 0;
    bool begun = false;
  };
  struct Latest {
    uint32_t batch = 0, copies = 0;
  };

  uint64_t batches_of(uint64_t index) const { return (buckets_[bucket_of_[index]].rows - 1) / size_ + 1; }
  uint64_t most_copies(uint64_t index) const { return (draws_[index] - 1) / batches_of(index) + 1; }
  uint64_t copies(const Positions& batch, uint64_t index) const {
    return std::ranges::count(batch, index, [&](uint32_t position) { return indices_[position]; });
  }

  // To the first open batch that has room for another copy of its row.
  void add(uint32_t position) {
    if (++added_ % kPieceRows == 0) between_();
    const uint64_t index = indices_[position];
    Bucket& bucket = buckets_[bucket_of_[index]];
    if (!std::exchange(bucket.begun, true)) begun_.push_back(bucket_of_[index]);
    size_t place = 0;
    if (draws_[index] > 1) {
      Latest& latest = latest_[index];
      if (latest.copies == most_copies(index)) latest = {latest.batch + 1, 0};
      if (latest.batch < bucket.first_open) latest = {bucket.first_open, 0};
      place = latest.batch - bucket.first_open, ++latest.copies;
    }
    if (place == bucket.open.size()) bucket.open.emplace_back();
    bucket.open[place].push_back(position);
    if (bucket.open[0].size() < size_) return;
    emit(bucket, std::move(bucket.open[0]));
    bucket.open.erase(bucket.open.begin()), ++bucket.first_open;
  }

  void emit(Bucket& bucket, Positions batch) {
    if (batch.size() == size_) bucket.full.push_back(made_.size());
    const uint32_t time = std::ranges::max(batch);
    made_.push_back({std::move(batch), time});
  }

  void take_open(Bucket& bucket, Positions& target) {
    bucket.first_open += bucket.open.size(), bucket.begun = false;
    for (const Positions& batch : std::exchange(bucket.open, {}))
      target.insert(target.end(), batch.begin(), batch.end());
  }

  // Makes batches of what is left. The short one first takes the copies that the full ones have no room for.
  void finish(Bucket& bucket) {
    const bool has_repeats = bucket.open.size() > 1;
    Positions left, first, others;
    take_open(bucket, left);
    std::unordered_map<uint64_t, uint64_t> taken;
    for (const uint32_t position : left) {
      const uint64_t index = indices_[position], room = most_copies(index) * (bucket.rows / size_);
      (has_repeats && room + taken[index]++ < draws_[index] ? first : others).push_back(position);
    }
    first.insert(first.end(), others.begin(), others.end());
    const size_t begin = made_.size();
    for (size_t at = 0, count = (first.size() - 1) % size_ + 1; at < first.size(); at += std::exchange(count, size_)) {
      emit(bucket, Positions(first.begin() + at, first.begin() + at + count));
    }
    for (bool changed = has_repeats; std::exchange(changed, false);) {
      for (size_t number = begin; number < made_.size(); ++number) changed |= thin_out(bucket, made_[number].positions);
    }
  }

  // Swaps each surplus copy of a row into the latest full batch that has room for it. Returns whether it swapped any.
  bool thin_out(const Bucket& bucket, Positions& batch) {
    std::unordered_map<uint64_t, uint64_t> counts;
    for (const uint32_t position : batch) ++counts[indices_[position]];
    bool changed = false;
    for (uint32_t& position : batch) {
      const uint64_t index = indices_[position], most = most_copies(index);
      if (counts[index] <= most) continue;
      between_();
      const auto has_room = [&](uint32_t number) { return copies(made_[number].positions, index) < most; };
      const auto found = std::find_if(bucket.full.rbegin(), bucket.full.rend(), has_room);
      if (found == bucket.full.rend()) continue;
      // That batch is as long as this one and has less of this row, so it has more of another.
      Positions& other = made_[*found].positions;
      const auto is_rarer_here = [&](uint32_t own) { return counts[indices_[own]] < copies(other, indices_[own]); };
      std::swap(position, *std::ranges::find_if(other, is_rarer_here));
      --counts[index], ++counts[indices_[position]], changed = true;
    }
    return changed;
  }

  std::span<const uint32_t> bucket_of_;
  uint64_t size_, added_ = 0;
  const std::function<void()>& between_;
  std::vector<uint64_t> indices_;  // By position.
  std::vector<uint32_t> draws_;    // By index: how often the epoch has it.
  std::vector<Latest> latest_;     // By index, if any is repeated: the batch that got it last.
  std::vector<Bucket> buckets_;
  std::vector<uint32_t> begun_;  // The buckets that may have open batches.
  std::vector<BucketBatch> made_;
};

}  // namespace

std::vector<BucketBatch> cut_buckets(const Order& order, std::span<const uint32_t> buckets, uint64_t batch_size,
                                     uint64_t lanes, const std::function<void()>& between) {
  return BucketCutter(order, buckets, batch_size, between).cut(lanes);
}

}  // namespace pyloader
