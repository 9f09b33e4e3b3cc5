#include "pipeline/pipeline.h"

#include "common/error.h"

#include "chunk/chunk_cache.h"
#include "chunk/mixture.h"
#include "chunk/packer.h"
#include "common/error.h"
#include "fixture.h"
#include "order/mix.h"

namespace pyloader {

using namespace std::chrono_literals;

static Job job_for(const Fixture& fixture, uint64_t batch_size, bool shuffle) {
  const std::shared_ptr<Table> table = fixture.open();
  std::shared_ptr<const Order> order = std::make_shared<StoredOrder>(table->size());
  if (shuffle) order = std::make_shared<FullShuffle>(table->size(), 1);
  return {table, fixture.plan, std::make_shared<Schedule>(order, Dealing{batch_size}, 0),
          std::make_shared<HeapDelivery>()};
}

static Outcome take(Pipeline& pipeline) {
  for (;;) {
    if (std::optional<Outcome> outcome = pipeline.try_take()) return std::move(*outcome);
    CHECK(pipeline.wait(60s));
  }
}

TEST(the_queue_orders_items_and_bounds_them) {
  constexpr uint64_t kItems = 20'000, kDepth = 5;
  OrderedQueue<std::unique_ptr<uint64_t>> queue(kDepth, kItems);
  std::atomic<uint64_t> asked{0};
  std::vector<std::jthread> producers;
  for (int i = 0; i < 8; ++i) {
    producers.emplace_back([&] {
      while (const auto ticket = queue.claim()) {
        CHECK(*ticket < asked + kDepth);
        queue.put(*ticket, std::make_unique<uint64_t>(*ticket));
      }
    });
  }
  for (uint64_t i = 0; i < kItems; ++i) {
    ++asked;
    CHECK(queue.wait(60s) && **queue.try_take(i % 2 ? 1 : 3) == i);
  }
}

TEST(batches_are_the_same_for_any_threads_and_depth) {
  const Fixture fixture(7, 1500);
  for (uint64_t batch_size : {2, 500}) {
    for (auto [threads, depth] : {std::pair(0, 0), {1, 1}, {2, 4}, {8, 3}, {8, 32}}) {
      const Job job = job_for(fixture, batch_size, true);
      Pipeline pipeline(job, threads, depth);
      Hand hand;
      for (uint64_t step = 0; step < job.schedule->steps(); ++step) {
        Outcome outcome = take(pipeline);
        job.schedule->deal(step, hand);
        CHECK(!outcome.error && outcome.batch.indices == hand.indices);
        Fixture::check(outcome.batch);
        if (step % 5) pipeline.recycle(std::move(outcome.batch));
      }
    }
  }
}

TEST(a_small_cache_serves_a_windowed_mix_to_many_threads) {
  const Fixture fixture(12, 40);
  const auto load = [&](size_t number, const Holds&) {
    return open_chunk(fixture.entries[number], fixture.layout, {});
  };
  const auto cache = ChunkCache::create(std::vector<ChunkCache::Size>(12, {40, 1}), {3}, load);
  const auto chunks = std::make_shared<ChunksRecipe>(std::vector<uint64_t>(12, 40), 0);
  const auto mix = std::make_shared<MixRecipe>(std::vector<std::shared_ptr<const Recipe>>{chunks, chunks},
                                               std::vector<uint64_t>{960, 480});
  const auto source =
      std::make_shared<Mixture>(std::vector<Mixture::Part>{{cache, {}}, {fixture.open(), {}}}, fixture.layout);
  const auto schedule = std::make_shared<Schedule>(mix->order({true, 4, 1}, 0), Dealing{7}, 0);
  Pipeline pipeline({source, fixture.plan, schedule, std::make_shared<HeapDelivery>()}, 6, 12);
  std::vector<int> counts(480);
  for (uint64_t step = 0; step < schedule->steps(); ++step) {
    Outcome outcome = take(pipeline);
    CHECK(!outcome.error);
    for (uint64_t& index : outcome.batch.indices) ++counts[index %= 480];
    Fixture::check(outcome.batch);
  }
  CHECK(counts == std::vector<int>(480, 3));
}

TEST(loading_ahead_takes_each_chunk_once_and_holds_few) {
  const Fixture fixture(48, 20);
  std::atomic<int> loads{0}, open{0}, most{0};
  const auto load = [&](size_t number, const Holds&) {
    if (++loads, number == 5 && loads > 48) throw StorageError("the store is down");
    if (const int now = ++open; now > most) most = now;
    return std::shared_ptr<const Chunk>(open_chunk(fixture.entries[number], fixture.layout, {}).release(),
                                        [&](const Chunk* chunk) { --open, delete chunk; });
  };
  const auto cache = ChunkCache::create(std::vector<ChunkCache::Size>(48, {20, 1}), {0, 8, 3}, load);
  const ChunksRecipe recipe(std::vector<uint64_t>(48, 20), 0);
  // A whole epoch; then others that end at an error, or are dropped on the way.
  for (uint64_t epoch = 0; epoch < 30; ++epoch) {
    const auto schedule = std::make_shared<Schedule>(recipe.order({true, 4, 1}, epoch), Dealing{8}, 0);
    Pipeline pipeline({cache, fixture.plan, schedule, std::make_shared<HeapDelivery>(), 0, 3}, 3, 3);
    for (uint64_t step = 0; step < schedule->steps() - epoch * 4; ++step) {
      const Outcome outcome = take(pipeline);
      CHECK(epoch > 0 || !outcome.error);
      if (outcome.error) break;
      Fixture::check(outcome.batch);
    }
    CHECK(epoch > 0 || (loads == 48 && most <= 8 + 3 + 4 + 3));
  }
  cache->set_limits({0, 0, 0});
  CHECK(open == 0);
}

TEST(packed_rows_stay_in_bounds_when_offsets_are_damaged) {
  const Fixture fixture(3, 20);
  Layout row{Kind::kStruct,
             false,
             {},
             {},
             {{Kind::kArray, false, {'i', 4}, {7}, {}},
              {Kind::kArray, false, {'i', 8}, {7}, {}},
              {Kind::kList, false, {}, {}, {{Kind::kNumber, false, {'i', 8}, {}, {}}}}}};
  row.number();
  const auto pack_all = [&] {
    const Packer packer(fixture.open({Access::kMap, false}), {fixture.layout.children[1], row, {60, 60, 60}, 99});
    Holds holds;
    Row found;
    for (uint64_t index = 0; index < packer.size(); ++index) {
      for (uint64_t variant : {0, 5}) packer.locate({&index, 1}, {&variant, 1}, &found, holds);
    }
  };
  pack_all();
  size_t refused = 0;
  for (uint64_t position = 0; position < fixture.entries[1].index_offset; ++position) {
    fixture.flip(1, position, position % 5);
    refused += !message_of<DataError>(pack_all).empty();
    fixture.flip(1, position, position % 5);
  }
  CHECK(refused > 100);
}

TEST(an_error_arrives_after_the_batches_before_it) {
  const Fixture fixture(4, 20);
  fixture.flip(2, 10, 1);
  Pipeline pipeline(job_for(fixture, 4, false), 4, 16);
  for (int step = 0; step < 10; ++step) CHECK(!take(pipeline).error);
  CHECK(message_of<DataError>([&] { std::rethrow_exception(take(pipeline).error); }).find("40.arrow") !=
        std::string::npos);
}

TEST(stopping_at_any_point_ends_the_threads) {
  const Fixture fixture(2, 30);
  for (int round = 0; round < 300; ++round) {
    Pipeline pipeline(job_for(fixture, 2, true), 1 + round % 5, 1 + round % 7);
    for (int step = 0; step < round % 31; ++step) take(pipeline);
    pipeline.stop();
    CHECK(pipeline.join(60s));
  }
}

}  // namespace pyloader
