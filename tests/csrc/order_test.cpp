#include <algorithm>
#include <numeric>

#include "check.h"
#include "order/schedule.h"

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

TEST(steps_cover_what_is_left_with_the_fewest_fillers) {
  constexpr uint64_t kStart = 3;
  Hand hand;
  for (uint64_t left = 0; left <= 120; ++left) {
    const auto order = std::make_shared<StoredOrder>(kStart + left);
    for (uint64_t world = 1; world <= 9; ++world) {
      for (uint64_t batch = 1; batch <= 5; ++batch) {
        const Schedule first(order, {batch, 0, world}, kStart);
        CHECK(first.steps() == (left + batch * world - 1) / (batch * world));
        uint64_t next = kStart, fillers = 0;
        for (uint64_t step = 0; step < first.steps(); ++step) {
          CHECK(first.position_after(step) == next);
          for (uint64_t rank = 0; rank < world; ++rank) {
            Schedule(order, {batch, rank, world}, kStart).deal(step, hand);
            CHECK(!hand.indices.empty() && hand.indices.size() <= batch);
            for (size_t i = 0; i < hand.real; ++i) CHECK(hand.indices[i] == next++);
            fillers += hand.indices.size() - hand.real;
          }
        }
        CHECK(next == kStart + left && first.position_after(first.steps()) == next);
        CHECK(fillers == (batch == 1 || left < world ? (world - left % world) % world : 0));
      }
    }
  }
}

}  // namespace pyloader
