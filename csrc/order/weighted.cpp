#include "order/weighted.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <numeric>
#include <stdexcept>

#include "order/hash.h"

namespace pyloader {
namespace {

constexpr uint64_t kRowsLabel = uint64_t{1} << 34, kGroupsLabel = kRowsLabel + 1, kPhaseLabel = kRowsLabel + 2,
                   kBlocksLabel = kRowsLabel + 3;
constexpr uint64_t kBlockRows = 1024;

}  // namespace

// An epoch's draws are numbered row by row, and shuffled as if they were rows.
class WeightedRecipe::Drawn final : public Order {
 public:
  Drawn(std::shared_ptr<const WeightedRecipe> recipe, Shuffle shuffle, uint64_t epoch)
      : Order(recipe->size(), shuffle.lanes), recipe_(std::move(recipe)), shuffle_(shuffle), epoch_(epoch) {}

  void resolve(std::span<uint64_t> positions, std::span<uint64_t> variants) const override {
    prepare();
    draws_->resolve(positions, variants);
    // In passes, so that the cache misses of different rows overlap.
    for (const uint64_t draw : positions) __builtin_prefetch(&guide_[draw >> shift_]);
    for (const uint64_t draw : positions) __builtin_prefetch(&ends_[guide_[draw >> shift_]]);
    for (uint64_t& draw : positions) draw = recipe_->index_at(place_of(draw));
  }

  Follower follow(BlockVisitor visitor) const override {
    prepare();
    return draws_->follow(visitor.through([this](uint64_t draw) { return recipe_->index_at(place_of(draw)); }));
  }

  std::optional<uint64_t> repeat(uint64_t position) const override {
    prepare();
    uint64_t variant = 0;
    draws_->resolve({&position, 1}, {&variant, 1});
    const uint64_t number = position - first_draw(place_of(position));
    return number ? std::optional(number) : std::nullopt;
  }

 private:
  uint64_t first_draw(uint64_t place) const { return place ? ends_[place - 1] : 0; }

  uint64_t place_of(uint64_t draw) const {
    const uint64_t* const near = &guide_[draw >> shift_];
    return std::upper_bound(ends_.begin() + near[0], ends_.begin() + near[1], draw) - ends_.begin();
  }

  // Done at first use: it takes a pass over all rows, which a loop that only counts its steps must not pay for.
  void prepare() const {
    std::call_once(prepared_, [&] {
      ends_ = recipe_->counts(derive(shuffle_.seed, epoch_));
      std::partial_sum(ends_.begin(), ends_.end(), ends_.begin());
      while (size() >> shift_ > ends_.size()) ++shift_;
      guide_.assign((size() >> shift_) + 2, 0);
      for (const uint64_t end : ends_) ++guide_[(end + (uint64_t{1} << shift_) - 1) >> shift_];
      std::partial_sum(guide_.begin(), guide_.end(), guide_.begin());

      const auto& [chunks, counts, chained] = recipe_->blocks_;
      Boundaries drawn;
      for (size_t i = 0; i < chunks.runs(); ++i) drawn.add(first_draw(chunks.start(i + 1)) - drawn.total());
      draws_ = ChunksRecipe(Blocks{drawn, counts, chained}).order(shuffle_, epoch_);
    });
  }

  std::shared_ptr<const WeightedRecipe> recipe_;
  Shuffle shuffle_;
  uint64_t epoch_;
  mutable std::once_flag prepared_;
  mutable std::vector<uint64_t> ends_;   // The draws of each row and of those before it.
  mutable std::vector<uint64_t> guide_;  // The place of every 2^shift_-th draw.
  mutable int shift_ = 0;
  mutable std::shared_ptr<const Order> draws_;
};

WeightedRecipe::WeightedRecipe(Blocks blocks, Numbers by_chunk, Numbers weights, Numbers groups, uint64_t length)
    : blocks_(std::move(blocks)),
      by_chunk_(std::move(by_chunk)),
      weights_(std::move(weights)),
      groups_(std::move(groups)),
      length_(length),
      totals_{std::reduce(weights_.begin(), weights_.end())} {
  for (const uint64_t group : groups_) {
    if (group >= totals_.size()) totals_.resize(group + 1);
    ++totals_[group];
  }
  if (weights_.size() + groups_.size() != index_range() || std::ranges::count(totals_, 0)) {
    throw std::invalid_argument("each row needs a weight or a group, and each group some weight");
  }
}

// A group's weights lie end to end, in a shuffled order, under evenly spaced points. In their stored order, weights
// that alternate could fall into step with the points. Blocks are shuffled, and the rows in each, which stays in the
// cache.
std::vector<uint64_t> WeightedRecipe::counts(uint64_t key) const {
  struct Line {
    uint64_t total, points, rest;
  };
  std::vector<Line> lines;
  const uint64_t groups = totals_.size(), rows = index_range(), blocks = (rows + kBlockRows - 1) / kBlockRows;
  const Permutation luck(groups, derive(key, kGroupsLabel)), shuffle(blocks, derive(key, kBlocksLabel));
  for (uint64_t group = 0; group < groups; ++group) {
    lines.push_back({totals_[group], length_ / groups + (luck(group) < length_ % groups),
                     derive(derive(key, kPhaseLabel), group) % totals_[group]});
  }

  std::vector<uint64_t> counts(rows);
  std::array<uint64_t, kBlockRows> storage{}, entries;
  const Numbers& table = groups_.empty() ? weights_ : groups_;
  for (uint64_t turn = 0; turn < blocks; ++turn) {
    const uint64_t block = shuffle(turn), first = block * kBlockRows, own_key = derive(derive(key, kRowsLabel), block);
    const auto places = std::span(storage).first(std::min(kBlockRows, rows - first));
    for (uint64_t i = 0; i < places.size(); ++i) {
      const uint64_t other = (scramble(own_key + i) >> 32) * (i + 1) >> 32;
      places[i] = places[other], places[other] = first + i;
    }
    for (size_t i = 0; i < places.size(); ++i) entries[i] = table[index_at(places[i])];
    for (size_t i = 0; i < places.size(); ++i) {
      Line& line = lines[groups_.empty() ? 0 : entries[i]];
      const auto reached = static_cast<unsigned __int128>(groups_.empty() ? entries[i] : 1) * line.points + line.rest;
      const uint64_t count = counts[places[i]] = reached / line.total;
      line.rest = static_cast<uint64_t>(reached) - count * line.total;
    }
  }
  return counts;
}

std::shared_ptr<const Order> WeightedRecipe::order(Shuffle shuffle, uint64_t epoch) const {
  return std::make_shared<Drawn>(shared_from_this(), shuffle, epoch);
}

}  // namespace pyloader
