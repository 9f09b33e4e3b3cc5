#include "pipeline/pipeline.h"

#include "common/error.h"
#include "fixture.h"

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
        const Outcome outcome = take(pipeline);
        job.schedule->deal(step, hand);
        CHECK(!outcome.error && outcome.batch.indices == hand.indices);
        Fixture::check(outcome.batch);
      }
    }
  }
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
