// torchvision's transforms, as draws that lead to edits. The draws are part of what a resumed job relies on.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "image/edits.h"

namespace pyloader {

// A number to draw: between two values, or else one of them.
struct Amount {
  std::vector<double> values;
  bool is_range = false;
};

struct Step {
  enum class Kind {
    kResize,
    kCenterCrop,
    kRandomCrop,
    kRandomResizedCrop,
    kFlip,
    kVerticalFlip,
    kPad,
    kRandomResize,  // The amount is the shorter side.
    kShortestSize,  // The same, rounded otherwise, and within `long_side`.
    kScaleJitter,   // The amount is a factor on the size that fits into `short_side` wide and `long_side` high.
    kAffine,        // Amounts: degrees, the shift in x and y, the scale, and degrees of shear in x and y.
    kTone,
    kSharpen,
    kOneChannel,
    kBlur,  // The sides are the kernel's.
    kErase,
    kReportErased,  // Only says where. The caller erases.
    kReportExtent,
    kAll,
    kShuffled,
    kOneOf,
    kFitBucket,
  } kind;
  int width = 0, height = 0;          // Of the result, if the step fixes them.
  int short_side = 0, long_side = 0;  // For a kResize that keeps the aspect ratio. 0 for no such demand.
  Filter filter = Filter::kBilinear;
  bool antialias = true, pad_if_needed = false;
  bool pads_twice = false;  // As torchvision's v1: the border first, and then what the crop still needs.
  std::array<double, 2> scale{}, ratio{};
  double chance = 0;
  Border border{};
  uint64_t label = 0;  // Its key is derived from its parent's with this.
  std::vector<Amount> amounts = {};
  Tone::Kind tone = {};
  bool fills = true;  // Whether a warp or an erasing uses the border's fill.
  bool expands = false;
  enum class Shift { kPixels, kRoundedShare, kCutShare } shift = {};  // Shares are of the picture's side.
  std::optional<std::array<double, 2>> centre = {};
  std::vector<Step> members = {};
  std::vector<double> shares = {};           // For kOneOf: each member's chance.
  int64_t most_pixels = 0, multiple_of = 1;  // For a kResize that keeps the aspect ratio.
  std::vector<Size> buckets = {};
  bool centred = false;
};

using Steps = std::vector<Step>;

// Where a step takes the point (x, y), and the picture that it is then in.
struct Move {
  std::array<double, 6> matrix;
  Size size;
  bool clips;
};

// All that was drawn for one image.
struct Drawn {
  std::vector<Edit> edits;  // Runs of crops, flips and a resize are one window.
  Size size;
  std::vector<Patch> rectangles;  // Where the device is to erase, and what is not padding.
  std::vector<Move> moves;
  Patch bucket_crop = {};  // Where the last kFitBucket has cropped its scaled image.
};

// `drawn` only lends its memory.
void draw(const Steps& steps, Size size, uint64_t key, int64_t max_pixels, Drawn& drawn);

// The size that the steps give to every image of this size, or of any size.
std::optional<Size> size_after(const Steps& steps, std::optional<Size> size);
// The bucket that is nearest in aspect ratio; of several, that which is nearest in area.
size_t nearest_bucket(std::span<const Size> buckets, Size size);
int channels_after(const Steps& steps, int channels);
size_t count_rectangles(const Steps& steps);

}  // namespace pyloader
