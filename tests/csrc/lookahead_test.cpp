#include <random>

#include "common/error.h"
#include "fixture.h"
#include "order/fixed_batches.h"
#include "order/recipe.h"
#include "pipeline/pipeline.h"

namespace pyloader {

using namespace std::chrono_literals;

// Counts the bytes that pages read, and those that are alive.
struct Store {
  OwnedBytes read(const std::vector<uint8_t>& file, uint64_t offset, uint64_t size, bool is_ahead) {
    (is_ahead ? ahead : missed) += size;
    most_alive = std::max(most_alive.load(), alive += size);
    const std::shared_ptr<std::vector<uint8_t>> copy(new std::vector(&file[offset], &file[offset] + size),
                                                     [this](auto* bytes) { alive -= bytes->size(), delete bytes; });
    return {*copy, copy};
  }

  std::atomic<uint64_t> ahead{0}, missed{0}, alive{0}, most_alive{0};
};

TEST(pages_give_the_bytes_of_the_file_within_their_bound) {
  constexpr uint64_t kSize = 100'003, kBound = 20'000;
  std::vector<uint8_t> file(kSize);
  std::ranges::generate(file, std::mt19937(0));
  Store store;
  std::atomic<int> calls{0};
  const auto read = [&](uint64_t offset, uint64_t size, bool is_ahead) {
    CHECK(offset % 256 == 0 && (size % 256 == 0 || offset + size == kSize));
    if (++calls % 13 == 0) throw StorageError("it failed");
    return store.read(file, offset, size, is_ahead);
  };
  const Pages pages(kSize, 256, read, std::make_shared<PageCache>(kBound));
  std::vector<std::jthread> threads;
  for (int seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&, seed] {
      std::mt19937 random(seed);
      Pins pins;
      for (int i = 0; i < 2000; ++i) {
        const uint64_t offset = random() % kSize, size = std::min<uint64_t>(random() % 2000, kSize - offset);
        std::vector<uint8_t> copy(size);
        try {
          if (i % 7 == 0) pages.read_ahead(offset, size, pins = {});
          pages.copy(offset, size, copy.data());
          CHECK(std::ranges::equal(copy, std::span(file).subspan(offset, size)));
        } catch (const StorageError&) {
        }
      }
    });
  }
  threads.clear();
  CHECK(store.alive > 0 && store.alive <= kBound);
}

static uint64_t run_to_the_end(const Job& job, size_t threads) {
  Pipeline pipeline(job, threads, 4);
  uint64_t rows = 0;
  for (uint64_t step = 0; step < job.schedule->steps();) {
    if (const std::optional<Outcome> outcome = pipeline.try_take()) {
      if (outcome->error) std::rethrow_exception(outcome->error);
      Fixture::check(outcome->batch);
      ++step, rows += outcome->batch.indices.size();
    } else {
      CHECK(pipeline.wait(60s));
    }
  }
  return rows;
}

static Job striped_job(const Fixture& fixture, std::shared_ptr<const Source> source, uint64_t ahead_bytes) {
  Blocks blocks;
  for (const ChunkEntry& entry : fixture.entries) blocks.chunks.add(entry.rows), blocks.counts.push_back(20);
  const auto schedule = std::make_shared<FixedBatches>(ChunksRecipe(blocks).order({true, 4, 1}, 0), Dealing{50}, 0);
  return {source,
          fixture.plan,
          schedule,
          std::make_shared<HeapDelivery>(),
          {.block_threads = 3, .nodes = fixture.plan->inputs(), .bytes = ahead_bytes, .in_place = true}};
}

TEST(blocks_are_read_ahead_once_and_dropped_when_their_lane_moves_on) {
  const Fixture fixture(4, 4000);
  std::vector<std::vector<uint8_t>> files;
  std::vector<ChunkCache::Size> sizes;
  uint64_t total = 0;
  for (const ChunkEntry& entry : fixture.entries) {
    const Buffer whole = read_chunk_file(entry, true);
    files.emplace_back(whole.data(), whole.data() + whole.size());
    total += sizes.emplace_back(ChunkCache::Size{entry.rows, entry.bytes}).bytes;
  }
  for (const uint64_t ahead_bytes : {0, 200'000}) {
    Store store;
    const auto open = [&](size_t number, const Holds&) {
      const ChunkEntry& entry = fixture.entries[number];
      const auto read = [&, number](uint64_t offset, uint64_t size, bool is_ahead) {
        return store.read(files[number], offset, size, is_ahead);
      };
      const auto bytes = std::make_shared<Bytes>("pages", std::make_shared<Pages>(entry.index_offset, 16, read));
      const Index index = parse_index("pages", std::span(files[number]).subspan(entry.index_offset), entry);
      return std::make_shared<const Chunk>(bytes, index.columns, fixture.layout);
    };
    const auto source = ChunkCache::create(sizes, fixture.layout, {}, open, ChunkSource::Reading::kRanges);
    CHECK(run_to_the_end(striped_job(fixture, source, ahead_bytes), 3) == 16'000);
    CHECK(store.missed == 0 && store.alive == 0);
    CHECK(store.ahead > total * 0.9 && store.ahead < total * 1.1 && store.most_alive < total / 4);
  }
}

TEST(blocks_of_local_files_are_read_ahead_and_damage_is_the_batchs_error) {
  const Fixture fixture(4, 4000);
  for (const Access access : {Access::kMap, Access::kPread}) {
    CHECK(run_to_the_end(striped_job(fixture, fixture.open({access}), 200'000), 2) == 16'000);
    Pipeline left_early(striped_job(fixture, fixture.open({access}), 200'000), 2, 4);
  }
  fixture.flip(2, 70'000, 3);
  for (const Access access : {Access::kMap, Access::kPread}) {
    const auto run = [&] { run_to_the_end(striped_job(fixture, fixture.open({access}), 200'000), 2); };
    CHECK(message_of<DataError>(run).find("do not match their checksum") != std::string::npos);
  }
}

}  // namespace pyloader
