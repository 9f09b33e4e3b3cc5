#include "order/mix.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <tuple>

#include "common/recent.h"
#include "order/hash.h"

namespace pyloader {
namespace {

using Wide = unsigned __int128;

}  // namespace

class MixRecipe::Mixed final : public Order {
 public:
  Mixed(std::shared_ptr<const MixRecipe> recipe, Shuffle shuffle, uint64_t epoch)
      : Order(recipe->size(), shuffle.lanes),
        recipe_(std::move(recipe)),
        shuffle_(shuffle),
        epoch_(epoch),
        passes_(recipe_->parts_.size()) {}

  void resolve(std::span<uint64_t> positions, std::span<uint64_t> variants) const override {
    std::vector<Draw> draws;
    draws.reserve(positions.size());
    for (size_t slot = 0; slot < positions.size(); ++slot) draws.push_back(draw(positions[slot], slot));
    std::ranges::sort(draws, {}, [](const Draw& draw) { return std::tie(draw.source, draw.item.pass, draw.slot); });

    std::vector<uint64_t> inner, inner_variants;
    for (auto first = draws.begin(), last = first; first != draws.end(); first = last) {
      inner.clear();
      for (; last != draws.end() && last->source == first->source && last->item.pass == first->item.pass; ++last) {
        inner.push_back(last->item.position);
      }
      inner_variants.assign(inner.size(), 0);
      pass(first->source, first->item.pass)->resolve(inner, inner_variants);
      for (size_t i = 0; i < inner.size(); ++i) {
        positions[first[i].slot] = recipe_->indices_.start(first->source) + inner[i];
        variants[first[i].slot] = inner_variants[i];
      }
    }
  }

  Follower follow(BlockVisitor visitor) const override {
    struct Pass {
      uint64_t number;
      std::shared_ptr<const Order> order;
      Follower follower;
    };
    std::vector<std::vector<Pass>> sources(passes_.size());
    std::vector<std::optional<std::shared_ptr<void>>> small(passes_.size());
    return [this, visitor = std::move(visitor), sources, small](uint64_t position) mutable {
      const Draw drawn = draw(position, 0);
      const Item item = drawn.item;
      const uint64_t first = recipe_->indices_.start(drawn.source), rows = recipe_->indices_.count(drawn.source);
      if (rows <= visitor.run * lane_count() / 16) {  // Its lanes' blocks would be tiny, so it is one for good.
        if (small[drawn.source]) return;
        std::vector<uint64_t> indices(rows);
        std::iota(indices.begin(), indices.end(), first);
        small[drawn.source] = visitor.open(indices, 0);
        return;
      }
      std::vector<Pass>& open = sources[drawn.source];
      // Lanes end a pass within a few turns of each other. Passes count modulo 2^64.
      const Wide size = recipe_->parts_[drawn.source].recipe->size(), slack = (visitor.reach + 8) * lane_count();
      std::erase_if(open, [&](const Pass& one) {
        const auto behind = static_cast<int64_t>(item.pass - one.number);
        return behind > 0 && (behind - 1) * size + item.position > slack;
      });
      auto own = std::ranges::find(open, item.pass, &Pass::number);
      if (own == open.end()) {
        const std::shared_ptr<const Order> order = pass(drawn.source, item.pass);
        const auto shifted = [first](uint64_t index) { return first + index; };
        own = open.insert(own, {item.pass, order, order->follow(visitor.through(shifted))});
      }
      own->follower(item.position);
    };
  }

  std::optional<uint64_t> repeat(uint64_t position) const override { return repeat_since(position, {epoch_, 0}); }
  bool is_periodic() const override { return true; }

  uint64_t reached(size_t source, uint64_t end) const {
    uint64_t furthest = 0;
    for (uint64_t lane = 0; lane < lane_count(); ++lane) {
      const uint64_t turns = turns_at(source, lane, end);
      if (turns) furthest = std::max(furthest, slot_of(source, lane, turns - 1) + 1);
    }
    return furthest;
  }

 private:
  struct Draw {
    size_t source, slot;
    Item item;
  };

  // A binary tree picks the source. Each lane runs it by itself, to read one lane of each source.
  uint64_t lane_count() const { return std::max<uint64_t>(lanes(), 1); }  // The full order is one lane.

  // How many draws a lane has from the sources before `source`. Quotas lie end to end, and are dealt round the lanes.
  uint64_t before(size_t source, uint64_t lane) const {
    return (recipe_->quotas_.start(source) + lane_count() - 1 - lane) / lane_count();
  }

  // At the fork between the sources below `middle` and the others: how many of a lane's earlier turns went left, and
  // whether this one does.
  std::pair<uint64_t, bool> fork(uint64_t lane, uint64_t turn, size_t low, size_t middle, size_t high) const {
    const uint64_t total = before(high, lane) - before(low, lane), left = before(middle, lane) - before(low, lane);
    const Wide share = Wide{turn} * left + Wide{total} * (2 * lane + 1) / (2 * lane_count());
    const auto went_left = static_cast<uint64_t>(share / total);
    return {went_left, share - Wide{went_left} * total + left >= total};
  }

  uint64_t slot_of(size_t source, uint64_t lane, uint64_t turn) const {
    return (before(source, lane) + turn) * lane_count() + lane - recipe_->quotas_.start(source);
  }

  Item item_of(size_t source, uint64_t epoch, uint64_t drawn) const {
    const Part& part = recipe_->parts_[source];
    const Wide item = Wide{epoch} * part.quota + part.first.position + drawn;
    const uint64_t size = part.recipe->size();
    return {part.first.pass + static_cast<uint64_t>(item / size), static_cast<uint64_t>(item % size)};
  }

  Draw draw(uint64_t position, size_t slot) const {
    const uint64_t lane = position % lane_count();
    uint64_t turn = position / lane_count();
    size_t low = 0, high = recipe_->quotas_.runs();
    while (high - low > 1) {
      const size_t middle = low + (high - low) / 2;
      if (const auto [went_left, goes_left] = fork(lane, turn, low, middle, high); goes_left) {
        high = middle, turn = went_left;
      } else {
        low = middle, turn -= went_left;
      }
    }
    return {low, slot, item_of(low, epoch_, slot_of(low, lane, turn))};
  }

  // How many of a lane's positions below `end` draw from a source.
  uint64_t turns_at(size_t source, uint64_t lane, uint64_t end) const {
    uint64_t turns = (end + lane_count() - 1 - lane) / lane_count();
    for (size_t low = 0, high = recipe_->quotas_.runs(); high - low > 1 && turns > 0;) {
      const size_t middle = low + (high - low) / 2;
      const uint64_t went_left = fork(lane, turns, low, middle, high).first;
      if (source < middle) {
        high = middle, turns = went_left;
      } else {
        low = middle, turns -= went_left;
      }
    }
    return turns;
  }

  uint64_t drawn_from(size_t source, uint64_t end) const {
    uint64_t drawn = 0;
    for (uint64_t lane = 0; lane < std::min(lane_count(), end); ++lane) drawn += turns_at(source, lane, end);
    return drawn;
  }

  // The epoch of the outermost mix began at `start` of this one's. A repeat's number is its pass.
  std::optional<uint64_t> repeat_since(uint64_t position, Item start) const {
    const auto [source, slot, item] = draw(position, 0);
    const Item first = item_of(source, start.pass, drawn_from(source, start.position));
    const std::shared_ptr<const Order> order = pass(source, item.pass);
    if (const auto* inner = dynamic_cast<const Mixed*>(order.get())) return inner->repeat_since(item.position, first);
    if (item.pass == first.pass && item >= first) return order->repeat(item.position);
    if (!dynamic_cast<const Arrangement*>(order.get()))  // It has repeats within a pass too.
      return derive(item.pass, order->repeat(item.position).value_or(0));
    if (item.pass != first.pass + 1 || first.position == 0) return item.pass;
    // The epoch began within the pass before this one, and so may have missed the sample there.
    uint64_t index = item.position, variant = 0;
    order->resolve({&index, 1}, {&variant, 1});
    const bool missed = dynamic_cast<const Arrangement&>(*pass(source, first.pass)).position_of(index) < first.position;
    return missed ? std::nullopt : std::optional(item.pass);
  }

  std::shared_ptr<const Order> pass(size_t source, uint64_t number) const {
    return passes_[source].get(number, [&] {
      const Part& part = recipe_->parts_[source];
      return part.recipe->order({shuffle_.enabled, shuffle_.lanes, derive(shuffle_.seed, part.label)}, number);
    });
  }

  std::shared_ptr<const MixRecipe> recipe_;
  Shuffle shuffle_;
  uint64_t epoch_;
  mutable std::vector<Recent<Order>> passes_;
};

MixRecipe::MixRecipe(std::vector<Part> parts) : parts_(std::move(parts)) {
  for (const Part& part : parts_) {
    if (part.quota > 0 && part.recipe->size() == 0) throw std::invalid_argument("cannot draw from an empty source");
    quotas_.add(part.quota);
    indices_.add(part.recipe->index_range());
  }
}

std::vector<uint64_t> MixRecipe::reached(uint64_t lanes, uint64_t end) const {
  const Mixed mixed(shared_from_this(), {true, lanes}, 0);
  std::vector<uint64_t> slots;
  for (size_t source = 0; source < parts_.size(); ++source) slots.push_back(mixed.reached(source, end));
  return slots;
}

std::shared_ptr<const Order> MixRecipe::order(Shuffle shuffle, uint64_t epoch) const {
  return std::make_shared<Mixed>(shared_from_this(), shuffle, epoch);
}

}  // namespace pyloader
