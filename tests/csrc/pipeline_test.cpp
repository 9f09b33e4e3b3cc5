#include "pipeline/pipeline.h"
#include "chunk/excerpt.h"

#include <barrier>

#include "common/error.h"
#include "fixture.h"
#include "order/fixed_batches.h"
#include "order/mix.h"
#include "source/chunk_cache.h"
#include "source/mixture.h"
#include "source/packer.h"

namespace pyloader {

using namespace std::chrono_literals;

static Job job_for(const Fixture& fixture, uint64_t batch_size, bool shuffle) {
  const std::shared_ptr<Table> table = fixture.open();
  std::shared_ptr<const Order> order = std::make_shared<StoredOrder>(table->size());
  if (shuffle) order = std::make_shared<FullShuffle>(table->size(), 1);
  return {table, fixture.plan, std::make_shared<FixedBatches>(order, Dealing{batch_size}, 0),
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
  queue.limit(kDepth);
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
    CHECK(queue.wait(60s) && **queue.try_take(i % 2) == i);
  }
}

TEST(batches_are_the_same_for_any_threads_and_depth) {
  const Fixture fixture(7, 1500);
  for (uint64_t batch_size : {2, 500}) {
    for (auto [threads, depth] : {std::pair(0, 0), {1, 1}, {2, 4}, {8, 3}, {8, 32}}) {
      const Job job = job_for(fixture, batch_size, true);
      Pipeline pipeline(job, threads, depth);
      BatchIndices batch_rows;
      for (uint64_t step = 0; step < job.schedule->steps(); ++step) {
        Outcome outcome = take(pipeline);
        job.schedule->deal(step, batch_rows);
        CHECK(!outcome.error && outcome.batch.indices == batch_rows.indices);
        Fixture::check(outcome.batch);
        if (step % 5) pipeline.recycle(std::move(outcome.batch));
      }
    }
  }
}

TEST(shared_work_runs_each_part_once_and_throws_the_first_error) {
  SharedWork shared_work;
  std::vector<std::jthread> helpers;
  for (int i = 0; i < 3; ++i) {
    helpers.emplace_back([&](std::stop_token stop) {
      while (!stop.stop_requested()) shared_work.help(), std::this_thread::yield();
    });
  }
  for (size_t round = 0; round < 500; ++round) {
    std::vector<int> runs(40);
    const size_t first_bad = round % 50;
    const SharedWork::Task task = [&](size_t part) {
      if (part % 7 == round % 7) std::this_thread::yield();
      if (++runs[part], part >= first_bad) throw DataError(std::to_string(part));
    };
    const std::string error = message_of<DataError>([&] { shared_work.share(runs.size(), task, [] {}); });
    CHECK(error == (first_bad < runs.size() ? std::to_string(first_bad) : ""));
    for (size_t part = 0; part < runs.size(); ++part) CHECK(runs[part] == 1 || (runs[part] == 0 && part > first_bad));
  }
}

// Its room shrinks with the batch that it is asked about as the `turn`th, as if that one were large.
class Shrinking final : public HeapDelivery {
 public:
  explicit Shrinking(int turn) : turn_(turn) {}
  size_t room_for(std::span<const TensorSpec>, size_t) override { return asked_++ < turn_ ? 16 : 3; }
  std::unique_ptr<BatchBuffers> open(std::span<const TensorSpec> tensors,
                                     std::unique_ptr<BatchBuffers> spent) override {
    ++opened;
    return HeapDelivery::open(tensors, std::move(spent));
  }
  bool to_device() const override { return true; }  // So that the consumer makes no batch.

  std::atomic<uint64_t> opened{0};

 private:
  const int turn_;
  std::atomic<int> asked_{0};
};

TEST(batches_that_lose_their_room_wait_for_it) {
  const Fixture fixture(2, 200);
  for (int round = 0; round < 100; ++round) {
    Job job = job_for(fixture, 4, true);
    const int turn = round % 20;
    const auto delivery = std::make_shared<Shrinking>(turn);
    job.delivery = delivery;
    Pipeline pipeline(job, 8, 16);
    for (uint64_t step = 0; step < job.schedule->steps() - round % 3 * 45; ++step) {
      CHECK(delivery->opened <= step + 3 + (step < turn + 16u ? turn : 0));
      const Outcome outcome = take(pipeline);
      CHECK(tensor_of<uint64_t>(outcome.batch, 0) == outcome.batch.indices);
    }
  }
}

static void decode_with(Plan& plan, const Layout& layout, std::shared_ptr<const RowDecoder> decoder) {
  plan = {};
  plan.add({"decoded", Form::kDecoded, layout, false, {}, {}, {}, std::move(decoder)});
}

// From a number, a list and a text: the list, or its length if `fixed`; then the number and the text's length.
class Summary final : public RowDecoder {
 public:
  explicit Summary(bool fixed)
      : RowDecoder({{0}, {1}, {2}}, {{{'u', 4}, fixed ? std::optional(Shape{}) : std::nullopt}, {{'u', 8}, Shape{2}}}) {
  }
  void decode(std::span<const Value> values, uint64_t, const Allocate& allocate) const override {
    const uint32_t length = values[1].size() / 4;
    if (outputs[0].shape) {
      std::memcpy(allocate(0, {}), &length, 4);
    } else {
      std::ranges::copy(values[1], allocate(0, {length}));
    }
    const uint64_t pair[] = {load_unaligned<uint64_t>(values[0].data()), values[2].size()};
    std::memcpy(allocate(1, {2}), pair, sizeof pair);
  }
};

TEST(a_decoder_reads_several_columns_and_gives_several_outputs) {
  const Fixture fixture(2, 12);
  for (bool fixed : {true, false}) {
    decode_with(*fixture.plan, fixture.layout, std::make_shared<Summary>(fixed));
    CHECK(fixture.plan->outputs.size() == 2);
    CHECK(fixture.plan->outputs[0].kind == (fixed ? Output::kTensor : Output::kTensorPerRow));
    Pipeline pipeline(job_for(fixture, 8, false), 2, 2);
    for (uint32_t first = 0; first < 24; first += 8) {
      const Outcome outcome = take(pipeline);
      const auto pairs = tensor_of<uint64_t>(outcome.batch, fixed ? 1 : 8);
      for (uint32_t row = 0, id = first; row < 8; ++row, ++id) {
        CHECK(pairs.at(2 * row) == id && pairs.at(2 * row + 1) == std::to_string(id).size());
        CHECK(fixed ? tensor_of<uint32_t>(outcome.batch, 0).at(row) == id % 5
                    : tensor_of<uint32_t>(outcome.batch, row) == std::vector<uint32_t>(id % 5, id));
      }
    }
  }
}

// No row is decoded until all threads are at it.
class Meeting final : public RowDecoder {
 public:
  Meeting(int threads, bool fixed)
      : RowDecoder({Path{}}, {Output{{}, fixed ? std::optional(Shape{1}) : std::nullopt}}), arrivals_(threads) {}
  void decode(std::span<const Value> values, uint64_t, const Allocate& allocate) const override {
    arrivals_.arrive_and_wait();
    std::this_thread::sleep_for(1ms);  // Or the batches would be too quick to share.
    *allocate(0, {1}) = values[0].back();
  }

 private:
  mutable std::barrier<> arrivals_;
};

TEST(all_threads_share_the_one_batch_that_there_is_room_for) {
  const Fixture fixture(1, 60);
  for (bool fixed : {true, false}) {
    decode_with(*fixture.plan, fixture.layout.children[2], std::make_shared<Meeting>(6, fixed));
    Pipeline pipeline(job_for(fixture, 12, false), 6, 1);
    for (size_t first = 0; first < 60; first += 12) {
      const Outcome outcome = take(pipeline);
      for (size_t row = 0; row < 12; ++row) {
        const char found =
            fixed ? tensor_of<char>(outcome.batch, 0).at(row) : tensor_of<char>(outcome.batch, row).at(0);
        CHECK(found == std::to_string(first + row).back());
      }
    }
  }
}

TEST(a_small_cache_serves_a_windowed_mix_to_many_threads) {
  const Fixture fixture(12, 40);
  const auto load = [&](size_t number, const Holds&) {
    return open_chunk(fixture.entries[number], fixture.layout, {});
  };
  const auto cache = ChunkCache::create(std::vector<ChunkCache::Size>(12, {40, 1}), fixture.layout, {3}, load);
  const auto chunks = std::make_shared<ChunksRecipe>(std::vector<uint64_t>(12, 40), 0);
  const auto mix = std::make_shared<MixRecipe>(std::vector<MixRecipe::Part>{{chunks, 960, 0}, {chunks, 480, 1}});
  const auto source = std::make_shared<Mixture>(std::vector<Mixture::Part>{{cache, {}}, {fixture.open(), {}}});
  const auto schedule = std::make_shared<FixedBatches>(mix->order({true, 4, 1}, 0), Dealing{7}, 0);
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
  std::atomic<bool> is_down{false};
  const auto load = [&](size_t number, const Holds&) {
    if (++loads, number == 5 && is_down) throw StorageError("the store is down");
    if (const int now = ++open; now > most) most = now;
    return std::shared_ptr<const Chunk>(open_chunk(fixture.entries[number], fixture.layout, {}).release(),
                                        [&](const Chunk* chunk) { --open, delete chunk; });
  };
  const auto cache = ChunkCache::create(std::vector<ChunkCache::Size>(48, {20, 1}), fixture.layout, {0, 8, 3}, load);
  const ChunksRecipe recipe(std::vector<uint64_t>(48, 20), 0);
  const auto run = [&](uint64_t epoch) {
    const auto schedule = std::make_shared<FixedBatches>(recipe.order({true, 4, 1}, epoch), Dealing{8}, 0);
    Pipeline pipeline({cache, fixture.plan, schedule, std::make_shared<HeapDelivery>(), 3}, 3, 3);
    for (uint64_t step = 0; step < schedule->steps() - epoch * 4; ++step) {
      const Outcome outcome = take(pipeline);
      CHECK(epoch > 0 || !outcome.error);
      if (outcome.error) break;
      Fixture::check(outcome.batch);
    }
  };
  // A thread that the system holds up may come to a chunk that has left the cache, so one exact epoch is enough.
  const auto is_exact = [&] { return loads == 48 && most <= 8 + 3 + 4 + 3; };
  for (int attempt = 0; attempt < 20 && !is_exact(); ++attempt) {
    cache->set_limits({0, 0, 0}), cache->set_limits({0, 8, 3});
    loads = most = 0;
    run(0);
  }
  CHECK(is_exact());
  // These epochs end at an error, or are dropped on the way.
  is_down = true;
  for (uint64_t epoch = 1; epoch < 30; ++epoch) run(epoch);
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
    const Packer packer(fixture.open({Access::kMap, false}),
                        Packing({{fixture.layout.children[1], std::string(row.children[0].dtype.size, 9), {}}}, row,
                                row.children[0].row_elements),
                        {60, 60, 60});
    Holds holds;
    Row found;
    for (uint64_t index = 0; index < packer.size(); ++index) {
      for (uint64_t variant : {0, 5}) {
        packer.locate({&index, 1}, {&variant, 1}, &found, holds);
        CHECK(excerpt({&found, 1}, row, row)->rows() == 1);
      }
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
