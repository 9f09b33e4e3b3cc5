// Saved states rely on these values, on every processor. The orders are those of tests/order_specification.py.
#include "check.h"
#include "chunk/crc32c.h"
#include "image/image_decoder.h"
#include "order/best_fit.h"
#include "order/budget.h"
#include "order/fixed_batches.h"
#include "order/mix.h"
#include "order/weighted.h"

namespace pyloader {

using Values = std::vector<uint64_t>;

static Values dealt(const Recipe& recipe, uint64_t lanes, uint64_t seed, uint64_t epoch, uint64_t start,
                    uint64_t count) {
  Values found(count), variants(count);
  for (uint64_t& position : found) position = start++;
  recipe.order({true, lanes, seed}, epoch)->resolve(found, variants);
  return found;
}

TEST(the_full_order_is_pinned) {
  CHECK(dealt(ChunksRecipe({10}, 0), 0, 0, 0, 0, 10) == Values{3, 2, 9, 5, 8, 4, 6, 0, 1, 7});
  CHECK(dealt(ChunksRecipe({1'000'000'000'000}, 0), 0, 42, 7, 500'000'000'000, 3) ==
        Values{540959284816, 150352170563, 245992074364});
  CHECK(dealt(ChunksRecipe({INT64_MAX}, 0), 0, 5, 2, uint64_t{1} << 62, 2) ==
        Values{5414538258333039440, 6699237002387834520});
}

TEST(windows_packs_and_mixes_are_pinned) {
  const auto chunks = std::make_shared<ChunksRecipe>(Values{3, 5, 4}, 0);
  const auto tokens = std::make_shared<ChunksRecipe>(Values{30, 7, 20}, 8);
  CHECK(dealt(*chunks, 2, 1, 0, 0, 12) == Values{5, 9, 3, 11, 6, 10, 7, 8, 4, 1, 0, 2});
  CHECK(dealt(*tokens, 2, 1, 0, 0, 7) == Values{0, 6, 1, 5, 3, 4, 2});
  const auto mix = std::make_shared<MixRecipe>(std::vector<MixRecipe::Part>{{chunks, 4, 0}, {tokens, 9, 1}});
  CHECK(dealt(*mix, 0, 1, 2, 0, 13) == Values{16, 6, 18, 15, 8, 17, 13, 18, 10, 15, 16, 0, 14});
}

TEST(weighted_draws_are_pinned) {
  const Values weights{5, 1, 0, 9, 3, 2, 8};
  const auto recipe = std::make_shared<WeightedRecipe>(Blocks{Boundaries(Values{7}), {}}, Numbers(),
                                                       Numbers(weights, nullptr), Numbers(), 12);
  Values counts(7);
  for (uint64_t index : dealt(*recipe, 0, 3, 1, 0, 12)) ++counts.at(index);
  CHECK(counts == Values{2, 0, 0, 4, 1, 1, 4});
}

TEST(budgets_and_whole_packing_are_pinned) {
  const std::vector<double> sizes{1, 8, 6, 4, 2, 9, 7, 5, 3, 1, 8, 6};
  const auto order = ChunksRecipe({12}, 0).order({true, 0, 3}, 1);
  const BudgetBatches steps(std::make_shared<BudgetPlan>(order, sizes, Budget{16, 99, 8}, true, derive(3, 1)), 0, 0, 1,
                            false);
  std::vector<Values> batches;
  BatchIndices batch_rows;
  for (uint64_t step = 0; step < steps.steps(); ++step)
    steps.deal(step, batch_rows), batches.push_back(batch_rows.indices);
  CHECK(batches == std::vector<Values>{{3, 4, 9, 0}, {1, 10}, {2, 7}, {8}, {6, 11}, {5}});

  Values rows{5, 2, 7, 3, 3, 1, 6, 4};
  best_fit(rows, 8);
  CHECK(rows == Values{0, 1, 2, 0, 3, 2, 1, 3});
}

TEST(the_keys_of_draws_are_pinned) {
  BatchIndices batch_rows;
  FixedBatches(ChunksRecipe({12}, 0).order({true, 0, 3}, 1), {2}, 0, derive(3, 1)).deal(0, batch_rows, true);
  CHECK(batch_rows.keys == Values{7688653592626844576u, 8953836524080481088u});
}

// The checksum is that of x86-64, whose pixels the Python tests compare with torchvision's.
TEST(augmented_pixels_are_the_same_on_every_processor) {
  using enum Step::Kind;
  const auto range = [](double low, double high) { return Amount{{low, high}, true}; };
  ImageDecoder::Options options;
  options.source.channels = 3, options.source.axes = "HWC", options.source.shape = {75, 99, 3};
  Steps& steps = options.views[0];
  const auto add = [&](Step::Kind kind, std::vector<Amount> amounts = {}) -> Step& {
    return steps.emplace_back(Step{.kind = kind,
                                   .scale = {0.1, 0.9},
                                   .ratio = {0.7, 1.4},
                                   .chance = 0.5,
                                   .label = steps.size(),
                                   .amounts = amounts});
  };
  add(kRandomResizedCrop), steps.back().width = 64, steps.back().height = 48;
  add(kFlip);
  for (int tone = 0; tone < 4; ++tone) add(kTone, {tone == 3 ? range(-0.4, 0.4) : range(0, 2)}).tone = Tone::Kind(tone);
  for (Filter filter : {Filter::kNearest, Filter::kBilinear}) {
    add(kAffine, {range(-30, 30), range(-3, 3), range(-3, 3), range(0.9, 1.3), range(-9, 9), {{0}}}).filter = filter;
  }
  add(kBlur, {range(0.1, 2)}), steps.back().short_side = steps.back().long_side = 5;
  add(kSharpen, {range(0, 2)});
  add(kErase).fills = false;

  std::vector<uint8_t> source(75 * 99 * 3), result(64 * 48 * 3), all;
  for (size_t i = 0; i < source.size(); ++i) source[i] = scramble(i);
  const ImageDecoder decoder(options);
  const std::vector<RowDecoder::Value> values{source};
  for (uint64_t key = 0; key < 50; ++key) {
    decoder.decode(values, key, [&](size_t, const RowDecoder::Shape&) { return result.data(); });
    all.insert(all.end(), result.begin(), result.end());
  }
  CHECK(crc32c(all.data(), all.size()) == 1280153079);
}

}  // namespace pyloader
