#include <random>
#include <thread>

#include "check.h"
#include "image/box_decoder.h"
#include "image/image_decoder.h"
#include "image/vectors.h"

namespace pyloader {

using Elements = std::vector<uint8_t>;

static Step random_step(std::mt19937& random, bool coloured) {
  using enum Step::Kind;
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const auto range = [](double low, double high) { return Amount{{low, high}, true}; };
  const Step::Kind kinds[] = {kResize, kCenterCrop, kRandomCrop, kFlip, kVerticalFlip, kPad,     kAffine,
                              kAffine, kBlur,       kErase,      kTone, kTone,         kSharpen, kOneChannel};
  Step step{kinds[below(coloured ? 14 : 10)]};
  if (step.kind <= kRandomCrop) step.width = 1 + below(70), step.height = 1 + below(12);
  step.label = random(), step.chance = 0.8, step.pad_if_needed = true, step.fills = below(2);
  step.border = {below(9), below(3), below(9), below(3), Edge(below(4)), {1, 2, 3, 255}};
  step.filter = step.kind == kAffine && below(2) ? Filter::kBilinear : Filter(below(4));
  step.scale = {0, 1}, step.ratio = {0.1, 9}, step.tone = Tone::Kind(below(9));
  step.amounts = {step.kind == kBlur                                    ? range(0.1, 6)
                  : step.kind == kTone && step.tone == Tone::Kind::kHue ? range(-0.5, 0.5)
                                                                        : range(0, 8)};
  if (step.kind == kBlur) step.short_side = 1 + 2 * below(12), step.long_side = 1 + 2 * below(12);
  if (step.kind == kAffine) {
    const double wild = below(8) ? 1 : 1e4;
    step.amounts = {range(-180, 180), range(-5, 5 * wild),    range(-5, 5), range(0.5 / wild, 2 / wild),
                    range(-90, 90),   {{below(9) ? 0. : 90.}}};
    if ((step.expands = below(4) == 0)) step.amounts = {range(-180, 180), {{0}}, {{0}}, {{1}}, {{0}}, {{0}}};
  }
  return step;
}

// A new thread has new buffers, so that a sanitizer sees their ends.
static Elements decoded(const RowDecoder& decoder, std::vector<RowDecoder::Value> values, uint64_t key, bool portable) {
  Elements result;
  const auto allocate = [&](size_t, const RowDecoder::Shape& shape) {
    size_t bytes = decoder.outputs[0].dtype.size;
    for (int64_t extent : shape) bytes *= extent;
    return (result = Elements(bytes)).data();
  };
  std::jthread([&] {
    portable_kernels = portable;
    decoder.decode(values, key, allocate);
  }).join();
  return result;
}

TEST(kernels_agree_with_their_portable_twins_on_odd_sizes) {
  std::mt19937 random(5);
  for (int round = 0; round < 3000; ++round) {
    const int width = 1 + (round < 1000 ? round % 10 : random() % 300), height = 1 + round / 10 % 10;
    ImageDecoder::Options options;
    const int channels = options.source.channels = 1 + random() % 4;
    options.source.axes = "HWC", options.source.shape = {height, width, channels};
    for (int count = 1 + random() % 4; count--;) options.views[0].push_back(random_step(random, channels % 2));
    Elements pixels(width * height * channels);
    for (uint8_t& byte : pixels) byte = random() % 3 ? random() : 255;

    const Elements planes = decoded(ImageDecoder(options), {pixels}, round, false);
    CHECK(!planes.empty() && planes == decoded(ImageDecoder(options), {pixels}, round, true));
    options.channels_last = true;
    const Elements joined = decoded(ImageDecoder(options), {pixels}, round, false);
    const size_t kept = channels_after(options.views[0], channels), count = planes.size() / kept;
    for (size_t i = 0; i < planes.size(); ++i) CHECK(joined.at(i) == planes[i % kept * count + i / kept]);
  }
}

TEST(boxes_stay_inside_their_picture) {
  std::mt19937 random(6);
  const Elements image(23 * 9);
  const std::vector<float> boxes{0, 0, 23, 9, 3, 3, 3, 8, -50, 2, 4, 1e9, 10, 4, 11, 5};
  const RowDecoder::Value value(reinterpret_cast<const uint8_t*>(boxes.data()), 4 * boxes.size());
  size_t survivors = 0;
  for (int round = 0; round < 300; ++round) {
    BoxDecoder::Options options{{}, {}, {{}, {'f', 4}, {4}}, BoxDecoder::Format::kCorners, {}, {'f', 4}};
    options.image.axes = "HW", options.image.shape = {9, 23}, options.image.channels = 1;
    options.steps = {random_step(random, false), random_step(random, false), Step{Step::Kind::kResize, 20, 20}};
    const Elements found = decoded(BoxDecoder(options), {value, value, image}, round, false);
    for (size_t at = 0; at < found.size(); at += 16, ++survivors) {
      const auto box = load_unaligned<std::array<float, 4>>(found.data() + at);
      CHECK(0 <= box[0] && box[0] < box[2] && box[2] <= 20 && 0 <= box[1] && box[1] < box[3] && box[3] <= 20);
    }
  }
  CHECK(survivors > 300 && survivors <= 900);
}

}  // namespace pyloader
