#include <algorithm>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "check.h"
#include "order/fixed_batches.h"
#include "order/hash.h"
#include "order/mix.h"
#include "order/striped.h"
#include "order/weighted.h"

namespace pyloader {

TEST(permutations_are_bijections_and_batched_equals_single) {
  for (uint64_t size : {1, 2, 3, 15, 16, 17, 255, 256, 257, 1000, 4097, 100'003}) {
    const Permutation permutation(size, size * 7);
    std::vector<uint64_t> values(size);
    std::iota(values.begin(), values.end(), 0);
    permutation.apply(values);
    for (uint64_t i = 0; i < size; ++i) CHECK(values[i] == permutation(i));
    std::sort(values.begin(), values.end());
    for (uint64_t i = 0; i < size; ++i) CHECK(values[i] == i);
  }
}

TEST(an_arrangement_finds_each_samples_position) {
  for (uint64_t pack_length : {0, 7}) {
    const ChunksRecipe recipe({90, 0, 3, 411, 1, 200}, pack_length);
    for (const Shuffle shuffle : {Shuffle{}, Shuffle{true, 0, 5}, Shuffle{true, 1, 5}, Shuffle{true, 8, 5}}) {
      const auto order = std::dynamic_pointer_cast<const Arrangement>(recipe.order(shuffle, 2));
      for (uint64_t position = 0; position < order->size(); ++position) {
        uint64_t index = position, variant = 0;
        order->resolve({&index, 1}, {&variant, 1});
        CHECK(order->position_of(index) == position);
      }
    }
  }
}

static Blocks random_blocks(std::mt19937& random) {
  Blocks blocks{{}, {}, random() % 3 == 0};
  for (size_t left = 1 + random() % 8; left > 0; --left) {
    blocks.chunks.add(random() % 4 ? random() % 300 + (left == 1) : left == 1);
    blocks.counts.push_back(1 + random() % 12);
  }
  return blocks;
}

static std::vector<uint64_t> indices_of(const Order& order) {
  std::vector<uint64_t> indices(order.size()), variants(order.size());
  std::iota(indices.begin(), indices.end(), 0);
  order.resolve(indices, variants);
  return indices;
}

TEST(stripes_hold_each_row_once_and_find_its_position) {
  std::mt19937 random(3);
  for (int round = 0; round < 300; ++round) {
    const StripedShuffle order(random_blocks(random), uint64_t{1} << round % 13, random());
    const std::vector<uint64_t> indices = indices_of(order);
    for (uint64_t position = 0; position < order.size(); ++position) {
      uint64_t alone = position, variant = 0;
      order.resolve({&alone, 1}, {&variant, 1});
      CHECK(alone == indices[position] && alone < order.size() && order.position_of(alone) == position);
    }
  }
}

TEST(stripes_of_a_huge_dataset_need_no_table_of_blocks) {
  const StripedShuffle order({Boundaries({uint64_t{1} << 62, 5}), {uint64_t{1} << 50, 1}}, 4096, 7);
  std::mt19937_64 random(4);
  for (int round = 0; round < 1000; ++round) {
    const uint64_t position = round ? random() % order.size() : order.size() - 1;
    uint64_t index = position, variant = 0;
    order.resolve({&index, 1}, {&variant, 1});
    CHECK(index < order.size() && order.position_of(index) == position);
  }
}

TEST(a_follower_opens_each_block_once_and_keeps_one_for_each_lane) {
  std::mt19937 random(5);
  for (int round = 0; round < 200; ++round) {
    const Blocks blocks = random_blocks(random);
    const uint64_t lanes = uint64_t{1} << round % 6;
    const StripedShuffle order(blocks, lanes, random());
    const std::vector<uint64_t> indices = indices_of(order);
    std::vector<std::weak_ptr<void>> holders(order.size());
    std::vector<int> times(order.size());
    const auto counter = std::make_shared<int>();  // Each open block has a copy.
    uint64_t opened = 0;
    const auto open = [&](std::vector<uint64_t>& rows, uint64_t) -> std::shared_ptr<void> {
      const auto holder = std::make_shared<std::shared_ptr<int>>(counter);
      for (const uint64_t row : rows) ++times.at(row), holders[row] = holder;
      CHECK(blocks.chunks.find(rows.front()) == blocks.chunks.find(rows.back()));
      ++opened;
      return holder;
    };
    const Order::Follower follower = order.follow({open});
    for (uint64_t position = 0; position < order.size(); ++position) {
      const uint64_t before = opened, index = indices[position];
      follower(position);
      CHECK(times[index] == 1 && (opened > before || !holders[index].expired()));
      CHECK(static_cast<uint64_t>(counter.use_count()) <= 1 + lanes);
    }
    CHECK(std::ranges::count(times, 1) == std::ssize(times));
    CHECK(opened <= std::reduce(blocks.counts.begin(), blocks.counts.end()) + lanes);  // A stripe's end cuts a block.
  }
}

static std::shared_ptr<const Recipe> random_mix(std::mt19937& random, int levels) {
  if (levels == 0) return std::make_shared<ChunksRecipe>(std::vector<uint64_t>{1 + random() % 9, random() % 30}, 0);
  std::vector<MixRecipe::Part> parts;
  for (size_t left = 1 + random() % 3; left > 0; --left) {
    parts.push_back({random_mix(random, random() % levels), random() % 70 + parts.empty(), parts.size()});
  }
  return std::make_shared<MixRecipe>(parts);
}

TEST(only_repeats_within_an_epoch_get_keys_of_their_own) {
  std::mt19937 random(1);
  BatchIndices dealt;
  for (int round = 0; round < 600; ++round) {
    const int levels = 1 + round % 3;
    const Shuffle shuffle{round % 5 != 0, round % 5 > 2 ? 4u : 0u, random()};
    const auto order = random_mix(random, levels)->order(shuffle, random() % 6);
    FixedBatches(order, {order->size()}, 0, 9).deal(0, dealt, true);
    CHECK(std::set(dealt.keys.begin(), dealt.keys.end()).size() == dealt.keys.size());
    std::set<uint64_t> seen, plain;
    for (size_t row = 0; row < dealt.indices.size(); ++row) {
      const uint64_t index = dealt.indices[row];
      const bool first = seen.insert(index).second;
      const bool is_plain = dealt.keys[row] == derive(derive(9, uint64_t{1} << 32), index);
      if (is_plain) plain.insert(index);
      CHECK(shuffle.lanes || first == is_plain);  // Lanes take their items slightly out of order.
    }
    CHECK((shuffle.lanes && levels > 1) || plain == seen);
  }
}

TEST(threads_agree_on_weighted_draws) {
  std::mt19937 random(2);
  for (int round = 0; round < 100; ++round) {
    const std::vector<uint64_t> chunks{1 + random() % 2000, 1 + random() % 9};
    std::vector<uint64_t> weights(chunks[0] + chunks[1]);
    for (uint64_t& weight : weights) weight = random() % 3;
    ++weights.back();
    const uint64_t length = std::reduce(weights.begin(), weights.end()) * (1 + round % 4);
    const auto recipe = std::make_shared<WeightedRecipe>(Blocks{Boundaries(chunks), {}}, Numbers(),
                                                         Numbers(weights, {}), Numbers(), length);
    const FixedBatches schedule(recipe->order({true, round % 2 * 4u, random()}, 0), {length}, 0);
    BatchIndices dealt, other;
    std::jthread beside([&] { schedule.deal(0, other, true); });
    schedule.deal(0, dealt, true);
    beside.join();
    CHECK(dealt.keys == other.keys && std::set(dealt.keys.begin(), dealt.keys.end()).size() == length);
    std::vector<uint64_t> counts(weights.size());
    for (const uint64_t index : dealt.indices) ++counts.at(index);
    for (size_t row = 0; row < counts.size(); ++row) CHECK(counts[row] == weights[row] * (1 + round % 4));
  }
}

TEST(steps_cover_what_is_left_with_the_fewest_fillers) {
  constexpr uint64_t kStart = 3;
  BatchIndices dealt;
  for (uint64_t left = 0; left <= 120; ++left) {
    const auto order = std::make_shared<StoredOrder>(kStart + left);
    for (uint64_t world = 1; world <= 9; ++world) {
      for (uint64_t batch = 1; batch <= 5; ++batch) {
        const FixedBatches first(order, {batch, 0, world}, kStart);
        CHECK(first.steps() == (left + batch * world - 1) / (batch * world));
        uint64_t next = kStart, fillers = 0;
        for (uint64_t step = 0; step < first.steps(); ++step) {
          CHECK(first.position_after(step) == next);
          for (uint64_t rank = 0; rank < world; ++rank) {
            FixedBatches(order, {batch, rank, world}, kStart).deal(step, dealt);
            CHECK(!dealt.indices.empty() && dealt.indices.size() <= batch);
            for (size_t i = 0; i < dealt.real; ++i) CHECK(dealt.indices[i] == next++);
            fillers += dealt.indices.size() - dealt.real;
          }
        }
        CHECK(next == kStart + left && first.position_after(first.steps()) == next);
        CHECK(fillers == (batch == 1 || left < world ? (world - left % world) % world : 0));
      }
    }
  }
}

}  // namespace pyloader
