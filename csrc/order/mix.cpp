#include "order/mix.h"

#include <algorithm>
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
        passes_(recipe_->sources_.size()) {}

  void resolve(std::span<uint64_t> positions, std::span<uint64_t> variants) const override {
    std::vector<Draw> draws;
    draws.reserve(positions.size());
    for (size_t slot = 0; slot < positions.size(); ++slot) draws.push_back(draw(positions[slot], slot));
    std::ranges::sort(draws, {}, [](const Draw& draw) { return std::tie(draw.source, draw.pass, draw.slot); });

    std::vector<uint64_t> inner, inner_variants;
    for (auto first = draws.begin(), last = first; first != draws.end(); first = last) {
      inner.clear();
      for (; last != draws.end() && last->source == first->source && last->pass == first->pass; ++last) {
        inner.push_back(last->position);
      }
      inner_variants.assign(inner.size(), 0);
      pass(first->source, first->pass)->resolve(inner, inner_variants);
      for (size_t i = 0; i < inner.size(); ++i) {
        positions[first[i].slot] = recipe_->indices_.start(first->source) + inner[i];
        variants[first[i].slot] = inner_variants[i];
      }
    }
  }

 private:
  struct Draw {
    size_t source, slot;
    uint64_t pass, position;
  };

  // Each lane runs the tree by itself, so that it reads one lane of each source. The full order is one lane.
  Draw draw(uint64_t position, size_t slot) const {
    const uint64_t count = std::max<uint64_t>(lanes(), 1), lane = position % count;
    const Boundaries& quotas = recipe_->quotas_;
    // Lay the quotas end to end and deal them round the lanes: this lane's draws from the sources before one.
    const auto before = [&](size_t source) { return (quotas.start(source) + count - 1 - lane) / count; };

    uint64_t turn = position / count;
    size_t low = 0, high = quotas.runs();
    while (high - low > 1) {
      const size_t middle = low + (high - low) / 2;
      const uint64_t total = before(high) - before(low), left = before(middle) - before(low);
      const Wide share = Wide{turn} * left + Wide{total} * (2 * lane + 1) / (2 * count);
      const auto went_left = static_cast<uint64_t>(share / total);
      if (share - Wide{went_left} * total + left >= total) {
        high = middle, turn = went_left;
      } else {
        low = middle, turn -= went_left;
      }
    }
    const Wide item = Wide{epoch_} * quotas.count(low) + ((before(low) + turn) * count + lane - quotas.start(low));
    const uint64_t size = recipe_->sources_[low]->size();
    return {low, slot, static_cast<uint64_t>(item / size), static_cast<uint64_t>(item % size)};
  }

  std::shared_ptr<const Order> pass(size_t source, uint64_t number) const {
    return passes_[source].get(number, [&] {
      return recipe_->sources_[source]->order({shuffle_.enabled, shuffle_.lanes, derive(shuffle_.seed, source)},
                                              number);
    });
  }

  std::shared_ptr<const MixRecipe> recipe_;
  Shuffle shuffle_;
  uint64_t epoch_;
  mutable std::vector<Recent<Order>> passes_;
};

MixRecipe::MixRecipe(std::vector<std::shared_ptr<const Recipe>> sources, const std::vector<uint64_t>& quotas)
    : sources_(std::move(sources)) {
  for (size_t i = 0; i < sources_.size(); ++i) {
    if (quotas.at(i) > 0 && sources_[i]->size() == 0) throw std::invalid_argument("cannot draw from an empty source");
    quotas_.add(quotas[i]);
    indices_.add(sources_[i]->index_range());
  }
}

std::shared_ptr<const Order> MixRecipe::order(Shuffle shuffle, uint64_t epoch) const {
  return std::make_shared<Mixed>(shared_from_this(), shuffle, epoch);
}

}  // namespace pyloader
