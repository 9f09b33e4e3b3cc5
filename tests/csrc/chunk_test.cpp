#include <sys/resource.h>

#include <numeric>
#include <random>

#include "common/error.h"
#include "common/row_copy.h"
#include "fixture.h"

namespace pyloader {

static Batch read_all(const Fixture& fixture, const Source& source) {
  BatchIndices batch_rows{std::vector<uint64_t>(source.size()), std::vector<uint64_t>(source.size()), source.size()};
  std::iota(batch_rows.indices.begin(), batch_rows.indices.end(), 0);
  static HeapDelivery delivery;
  return Gatherer(source, *fixture.plan, delivery).gather(batch_rows);
}

TEST(crc32c_matches_the_published_vectors) {
  const std::vector<uint8_t> zeros(32, 0), ones(32, 0xff);  // RFC 3720, B.4.
  for (auto function : {crc32c, crc32c_portable}) {
    CHECK(function(reinterpret_cast<const uint8_t*>("123456789"), 9) == 0xe3069283);
    CHECK(function(zeros.data(), 32) == 0x8a9136aa && function(ones.data(), 32) == 0x62a8ab43);
  }
}

TEST(hardware_and_portable_crc32c_agree) {
  std::printf("  accelerated: %d\n", crc32c_is_accelerated());
  std::mt19937 random(1);
  std::vector<uint8_t> data(200'000);
  for (uint8_t& byte : data) byte = random();
  for (size_t base : {0, 65'500, 131'000}) {
    for (size_t size = base; size < base + 70; ++size) {
      CHECK(crc32c(data.data() + size % 9, size) == crc32c_portable(data.data() + size % 9, size));
    }
  }
}

template <size_t kRows>
void check_row_copies(size_t size, std::mt19937& random) {
  std::vector<std::vector<uint8_t>> sources(kRows, std::vector<uint8_t>(size));
  std::vector<uint8_t> expected(size % 67, 7);
  LongRow rows[kRows];
  for (size_t i = 0; i < kRows; ++i) {
    for (uint8_t& byte : sources[i]) expected.push_back(byte = random());
    rows[i] = {sources[i].data(), 0};
  }
  expected.resize(expected.size() + 100, 7);
  for (bool bypass_cache : {false, true}) {
    std::vector<uint8_t> found(expected.size(), 7);
    copy_rows<kRows>(found.data() + size % 67, rows, size, bypass_cache);
    CHECK(found == expected);
  }
}

TEST(vector_row_copies_equal_memcpy) {
  std::mt19937 random(2);
  for (size_t least : {kLongRowBytes, kAheadBytes}) {
    for (size_t size = least; size < least + 300; ++size) {
      check_row_copies<1>(size, random);
      check_row_copies<kRowsAtOnce>(size, random);
    }
  }
}

TEST(rows_are_gathered_by_map_and_by_pread) {
  const Fixture fixture(3, 3000);
  for (Access access : {Access::kMap, Access::kPread}) Fixture::check(read_all(fixture, *fixture.open({access})));
}

TEST(more_files_than_descriptors) {
  const Fixture fixture(100, 2);
  rlimit before{};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit few{32, before.rlim_max};
  setrlimit(RLIMIT_NOFILE, &few);
  Fixture::check(read_all(fixture, *fixture.open({Access::kPread})));
  setrlimit(RLIMIT_NOFILE, &before);
}

TEST(every_flipped_bit_is_an_error_and_none_escapes_the_bounds) {
  const Fixture fixture(1, 12);
  for (uint64_t position = 0; position < fixture.entries[0].bytes; ++position) {
    for (int bit : {0, 3, 7}) {
      fixture.flip(0, position, bit);
      CHECK(message_of<DataError>([&] { read_all(fixture, *fixture.open()); }).find("0.arrow") != std::string::npos);
      message_of<DataError>([&] { read_all(fixture, *fixture.open({Access::kMap, false})); });
      fixture.flip(0, position, bit);
    }
  }
}

TEST(boundaries_skip_empty_runs) {
  Boundaries runs;
  for (uint64_t count : {0, 2, 0, 0, 1, 3, 0}) runs.add(count);
  const size_t expected[] = {1, 1, 4, 5, 5, 5};
  for (uint64_t item = 0; item < 6; ++item) CHECK(runs.find(item) == expected[item]);
}

}  // namespace pyloader
