#include "order/recipe.h"

#include <mutex>

#include "order/hash.h"
#include "order/windowed.h"

namespace pyloader {
namespace {

// An order with lanes, of rows whose indices do not go chunk by chunk.
class Regrouped final : public Arrangement {
 public:
  Regrouped(std::shared_ptr<const Arrangement> shuffle, Numbers by_chunk)
      : Arrangement(shuffle->size(), shuffle->lanes()), shuffle_(std::move(shuffle)), by_chunk_(std::move(by_chunk)) {}

  void resolve(std::span<uint64_t> positions, std::span<uint64_t> variants) const override {
    shuffle_->resolve(positions, variants);
    for (uint64_t& position : positions) position = by_chunk_[position];
  }

  Follower follow(BlockVisitor visitor) const override {
    return shuffle_->follow(visitor.through([this](uint64_t place) { return by_chunk_[place]; }));
  }

  uint64_t position_of(uint64_t index) const override {
    std::call_once(inverted_, [&] {
      places_.resize(size());
      for (uint64_t place = 0; place < size(); ++place) places_[by_chunk_[place]] = place;
    });
    return shuffle_->position_of(places_[index]);
  }

 private:
  std::shared_ptr<const Arrangement> shuffle_;
  Numbers by_chunk_;
  mutable std::once_flag inverted_;
  mutable std::vector<uint64_t> places_;
};

class Streamed final : public Arrangement {
 public:
  using Arrangement::Arrangement;
  void resolve(std::span<uint64_t>, std::span<uint64_t>) const override {}
  uint64_t position_of(uint64_t index) const override { return index; }
  Follower follow(BlockVisitor) const override {
    return [](uint64_t) {};
  }
};

}  // namespace

std::shared_ptr<const Order> StreamRecipe::order(Shuffle, uint64_t) const { return std::make_shared<Streamed>(size_); }

std::shared_ptr<const Order> ChunksRecipe::order(Shuffle shuffle, uint64_t epoch) const {
  if (!shuffle.enabled) return std::make_shared<StoredOrder>(size());
  const uint64_t key = derive(shuffle.seed, epoch);
  if (shuffle.lanes == 0) return std::make_shared<FullShuffle>(size(), key);
  std::shared_ptr<const Arrangement> laned;
  if (items_.counts.empty()) {
    laned = std::make_shared<WindowedShuffle>(items_.chunks, pack_length_, shuffle.lanes, key);
  } else {
    laned = std::make_shared<StripedShuffle>(items_, shuffle.lanes, key);
  }
  return by_chunk_.empty() ? laned : std::make_shared<Regrouped>(laned, by_chunk_);
}

}  // namespace pyloader
