#include "image/steps.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "order/hash.h"

namespace pyloader {
namespace {

class Draws {
 public:
  explicit Draws(uint64_t key) : key_(key) {}
  double uniform(double low, double high) {
    return low + (high - low) * static_cast<double>(derive(key_, count_++) >> 11) * 0x1p-53;
  }
  int up_to(int highest) { return std::min(highest, static_cast<int>(uniform(0, highest + 1.0))); }
  double operator()(const Amount& amount) {
    const std::vector<double>& values = amount.values;
    return amount.is_range ? uniform(values.at(0), values.at(1)) : values.at(up_to(values.size() - 1));
  }
  uint64_t word() { return derive(key_, count_++); }
  uint64_t members_key() const { return derive(key_, uint64_t{1} << 32); }

 private:
  uint64_t key_, count_ = 0;
};

// Halves go to the even number, as in Python.
int rounded(double value) { return static_cast<int>(std::nearbyint(std::min(value, 2e9))); }

// Both sides become multiples of a unit. They are rounded to the nearest, or else shrunk alike and rounded down.
Size within_pixels(const Step& step, Size size) {
  const double unit = step.multiple_of, most = step.most_pixels ? step.most_pixels : HUGE_VAL;
  const double width = size.first, height = size.second, shrink = std::sqrt(width * height / most);
  const auto units = [](double count) { return std::max(1.0, count); };
  double across = units(std::nearbyint(width / unit)), down = units(std::nearbyint(height / unit));
  if (across * down * unit * unit > most) {
    across = units(std::floor(width / shrink / unit)), down = units(std::floor(height / shrink / unit));
    const double room = std::floor(most / (unit * unit));  // A side that was raised to one unit takes from the other.
    across = std::min(across, room), down = std::min(down, room);
  }
  return {rounded(across * unit), rounded(down * unit)};
}

Size resized(const Step& step, int width, int height, int64_t short_side) {
  if (step.width) return {step.width, step.height};
  if (!short_side && !step.long_side) return within_pixels(step, {width, height});
  const int64_t small = std::min(width, height), large = std::max(width, height);
  int64_t long_side = short_side * large / small;
  if (step.long_side && (!short_side || long_side > step.long_side)) {
    short_side = short_side ? step.long_side * short_side / long_side : step.long_side * small / large;
    long_side = step.long_side;
  }
  const Size sides(std::max<int64_t>(short_side, 1), std::min<int64_t>(long_side, INT32_MAX));
  return within_pixels(step, width <= height ? sides : Size(sides.second, sides.first));
}

// From the result to the source, about the centre of each. The arithmetic is torchvision's.
std::array<double, 6> inverse_affine(const std::array<double, 6>& drawn, double cx, double cy) {
  const auto radians = [](double degrees) { return degrees * (std::numbers::pi / 180); };
  const auto [degrees, tx, ty, scale, shear_x, shear_y] = drawn;
  const double angle = radians(degrees), slant = std::tan(radians(shear_x)), lean = radians(shear_y);
  const double a = std::cos(angle - lean) / std::cos(lean), b = -(a * slant + std::sin(angle));
  const double c = std::sin(angle - lean) / std::cos(lean), d = std::cos(angle) - c * slant;
  std::array<double, 6> m{d / scale, -b / scale, 0, -c / scale, a / scale, 0};
  m[2] = cx - m[0] * (cx + tx) - m[1] * (cy + ty), m[5] = cy - m[3] * (cx + tx) - m[4] * (cy + ty);
  return m;
}

// The whole pixels that a side covers once it is turned, if it then reaches this far from its centre.
int expanded(int side, double reach) {
  const auto cut = [](double value) { return std::trunc(value / 1e-4) * 1e-4; };
  return rounded(std::ceil(cut(0.5 * side + reach)) - std::floor(cut(0.5 * side - reach)));
}

// Whether a flip gives the same before it as after it.
bool is_symmetric(const Edit& edit) {
  return std::holds_alternative<Tone>(edit) || std::holds_alternative<Blur>(edit) ||
         std::holds_alternative<Sharpen>(edit) || std::holds_alternative<OneChannel>(edit);
}

class Planner {
 public:
  Planner(Drawn& drawn, int64_t max_pixels) : drawn_(drawn), edits_(drawn.edits), max_pixels_(max_pixels) {}

  void apply(const Step& step, uint64_t parents_key) {
    using enum Step::Kind;
    Draws draws(derive(parents_key, step.label));
    switch (step.kind) {
      case kResize:
        return resize(step, resized(step, width(), height(), step.short_side));
      case kCenterCrop: {
        const int wide = std::max(0, step.width - width()), high = std::max(0, step.height - height());
        pad({wide / 2, high / 2, (wide + 1) / 2, (high + 1) / 2, Edge::kConstant, step.border.fill});
        return crop(rounded((width() - step.width) / 2.0), rounded((height() - step.height) / 2.0), step.width,
                    step.height);
      }
      case kRandomCrop:
        return random_crop(step, draws);
      case kRandomResizedCrop:
        random_area(step, draws);
        return resize(step, {step.width, step.height});
      case kFlip:
      case kVerticalFlip:
        return draws.uniform(0, 1) < step.chance ? flip(step.kind == kFlip) : void();
      case kPad:
        return pad(step.border);
      case kRandomResize:
        return resize(step, resized(step, width(), height(), draws(step.amounts.at(0))));
      case kShortestSize: {
        const double most = step.long_side ? 1.0 * step.long_side / std::max(width(), height()) : HUGE_VAL;
        return rescale(step, std::min(draws(step.amounts.at(0)) / std::min(width(), height()), most));
      }
      case kScaleJitter: {
        const double fitting = std::min(1.0 * step.short_side / width(), 1.0 * step.long_side / height());
        return rescale(step, fitting * draws(step.amounts.at(0)));
      }
      case kAffine:
        return affine(step, draws);
      case kTone:
        return edits_.push_back(Tone{step.tone, draws(step.amounts.at(0))});
      case kSharpen:
        return edits_.push_back(Sharpen{draws(step.amounts.at(0))});
      case kOneChannel:
        return edits_.push_back(OneChannel{});
      case kBlur:
        return edits_.push_back(Blur{{step.short_side, step.long_side}, draws(step.amounts.at(0))});
      case kErase:
        if (const Patch patch = random_patch(step, draws); patch.width && patch.height) edits_.push_back(patch);
        return;
      case kReportErased:
        return drawn_.rectangles.push_back(random_patch(step, draws));
      case kReportExtent:
        return drawn_.rectangles.push_back({0, 0, height(), width()});
      case kAll:
        for (const Step& member : step.members) apply(member, draws.members_key());
        return;
      case kShuffled: {
        std::vector<size_t> order(step.members.size());
        std::iota(order.begin(), order.end(), 0);
        for (size_t i = 0; i < order.size(); ++i) std::swap(order[i], order[draws.up_to(i)]);
        for (size_t i : order) apply(step.members[i], draws.members_key());
        return;
      }
      case kFitBucket:
        return fit_bucket(step, draws);
      case kOneOf: {
        size_t chosen = 0;
        for (double left = draws.uniform(0, 1); chosen + 1 < step.members.size(); ++chosen) {
          if ((left -= step.shares.at(chosen)) < 0) break;
        }
        return apply(step.members.at(chosen), draws.members_key());
      }
    }
  }

 private:
  int width() const { return drawn_.size.first; }
  int height() const { return drawn_.size.second; }

  Window& new_window() { return std::get<Window>(edits_.emplace_back(Window(width(), height()))); }
  Window& window() {
    return std::holds_alternative<Window>(edits_.back()) ? std::get<Window>(edits_.back()) : new_window();
  }

  void move(std::array<double, 6> matrix, Size size, bool clips) {
    drawn_.moves.push_back({matrix, drawn_.size = size, clips});
  }

  void crop(int left, int top, int new_width, int new_height) {
    window().x.crop(left, new_width), window().y.crop(top, new_height);
    move({1, 0, -1.0 * left, 0, 1, -1.0 * top}, {new_width, new_height}, true);
  }

  void flip(bool across) {
    Window* earlier = std::get_if<Window>(&*std::find_if_not(edits_.rbegin(), edits_.rend(), is_symmetric));
    Window& flipped = earlier ? *earlier : new_window();
    (across ? flipped.x : flipped.y).flipped ^= true;
    move(across ? std::array<double, 6>{-1, 0, 1.0 * width(), 0, 1, 0}
                : std::array<double, 6>{1, 0, 0, 0, -1, 1.0 * height()},
         drawn_.size, false);
  }

  void resize(const Step& step, Size size) {
    check_pixels(size.first, size.second, max_pixels_);
    // Picking the nearest pixel is not symmetric, so it must come after a flip.
    const bool flipped = step.filter < Filter::kBilinear && (window().x.flipped || window().y.flipped);
    Window& own = window().resamples() || flipped ? new_window() : window();
    own.filter = step.filter, own.antialias = step.antialias;
    own.x.resize(size.first), own.y.resize(size.second);
    move({1.0 * size.first / width(), 0, 0, 0, 1.0 * size.second / height(), 0}, size, false);
  }

  void rescale(const Step& step, double factor) {
    const auto scaled = [&](int side) { return static_cast<int>(std::clamp(side * factor, 1.0, 2e9)); };
    resize(step, {scaled(width()), scaled(height())});
  }

  void pad(Border border) {
    if (!border.any()) return;
    const int64_t wide = int64_t{width()} + border.left + border.right,
                  high = int64_t{height()} + border.top + border.bottom;
    check_pixels(wide, high, max_pixels_);
    edits_.push_back(border);
    move({1, 0, 1.0 * border.left, 0, 1, 1.0 * border.top}, Size(wide, high), true);
  }

  void affine(const Step& step, Draws& draws) {
    std::array<double, 6> drawn;
    for (size_t i = 0; i < drawn.size(); ++i) drawn[i] = draws(step.amounts.at(i));
    for (auto [shift, side] : {std::pair(&drawn[1], width()), std::pair(&drawn[2], height())}) {
      if (step.shift != Step::Shift::kPixels) *shift *= side;
      *shift = step.shift == Step::Shift::kRoundedShare ? std::nearbyint(*shift) : std::trunc(*shift * (1 + 1e-9));
    }
    const double half_width = 0.5 * width(), half_height = 0.5 * height();
    const auto [cx, cy] = step.centre.value_or(std::array{half_width, half_height});
    Warp warp{inverse_affine(drawn, cx - half_width, cy - half_height), drawn_.size, step.filter == Filter::kBilinear};
    const auto [a, b, tx, c, d, ty] = warp.to_source;
    if (step.fills) warp.fill = step.border.fill;
    if (step.expands && std::fmod(drawn[0], 90) == 0) {
      if (std::fmod(drawn[0], 180) != 0) warp.size = {height(), width()};
    } else if (step.expands) {
      warp.size = {expanded(width(), std::abs(a) * half_width + std::abs(b) * half_height),
                   expanded(height(), std::abs(c) * half_width + std::abs(d) * half_height)};
    }
    check_pixels(warp.size.first, warp.size.second, max_pixels_);
    edits_.push_back(warp);
    const double k = 1 / (a * d - b * c), x = tx + half_width, y = ty + half_height;
    move({k * d, -k * b, 0.5 * warp.size.first - k * (d * x - b * y), -k * c, k * a,
          0.5 * warp.size.second - k * (a * y - c * x)},
         warp.size, true);
  }

  void random_crop(const Step& step, Draws& draws) {
    const auto [left, above, right, below, edge, fill] = step.border;
    const int64_t padded_width = int64_t{width()} + left + right, padded_height = int64_t{height()} + above + below;
    const int wide = std::max<int64_t>(0, step.width - padded_width),
              high = std::max<int64_t>(0, step.height - padded_height);
    if ((wide || high) && !step.pad_if_needed) {
      throw DataError("an image of " + std::to_string(padded_width) + " x " + std::to_string(padded_height) +
                      " pixels is smaller than its RandomCrop. Pass pad_if_needed=True, or Resize it first");
    }
    if (step.pads_twice) {
      pad(step.border);
      pad({wide, high, wide, high, edge, fill});
    } else {
      pad({left + wide, above + high, right + wide, below + high, edge, fill});
    }
    const int top = draws.up_to(height() - step.height);
    crop(draws.up_to(width() - step.width), top, step.width, step.height);
  }

  void fit_bucket(const Step& step, Draws& draws) {
    const auto [wide, high] = step.buckets.at(nearest_bucket(step.buckets, drawn_.size));
    const double factor = std::max(1.0 * wide / width(), 1.0 * high / height());
    resize(step, {std::max(wide, rounded(width() * factor)), std::max(high, rounded(height() * factor))});
    const auto start = [&](int room) { return step.centred ? rounded(room / 2.0) : draws.up_to(room); };
    const int top = start(height() - high), left = start(width() - wide);
    crop(left, top, wide, high);
    drawn_.bucket_crop = {top, left, high, wide};
  }

  void random_area(const Step& step, Draws& draws) {
    for (int attempt = 0; attempt < 10; ++attempt) {
      const double area = static_cast<double>(width()) * height() * draws.uniform(step.scale[0], step.scale[1]);
      const double ratio = std::exp(draws.uniform(std::log(step.ratio[0]), std::log(step.ratio[1])));
      const int wide = rounded(std::sqrt(area * ratio)), high = rounded(std::sqrt(area / ratio));
      if (wide < 1 || wide > width() || high < 1 || high > height()) continue;
      const int top = draws.up_to(height() - high);
      return crop(draws.up_to(width() - wide), top, wide, high);
    }
    // The largest central area with an allowed ratio.
    const int wide = std::clamp(rounded(height() * step.ratio[1]), 1, width()),
              high = std::clamp(rounded(width() / step.ratio[0]), 1, height());
    crop((width() - wide) / 2, (height() - high) / 2, wide, high);
  }

  // Empty if nothing is erased.
  Patch random_patch(const Step& step, Draws& draws) const {
    for (int attempt = draws.uniform(0, 1) < step.chance ? 0 : 10; attempt < 10; ++attempt) {
      const double area = static_cast<double>(width()) * height() * draws.uniform(step.scale[0], step.scale[1]);
      const double ratio = std::exp(draws.uniform(std::log(step.ratio[0]), std::log(step.ratio[1])));
      const int high = rounded(std::sqrt(area * ratio)), wide = rounded(std::sqrt(area / ratio));
      if (high >= height() || wide >= width()) continue;
      const std::optional<Colour> fill = step.fills ? std::optional(step.border.fill) : std::nullopt;
      return {draws.up_to(height() - high), draws.up_to(width() - wide), high, wide, fill, draws.word()};
    }
    return {};
  }

  Drawn& drawn_;
  std::vector<Edit>& edits_;
  int64_t max_pixels_;
};

std::optional<Size> size_after(const Step& step, std::optional<Size> size) {
  using enum Step::Kind;
  if (step.width) return Size(step.width, step.height);
  if (step.kind == kAll || step.kind == kShuffled) return size_after(step.members, size);
  if (step.kind == kOneOf) {
    const std::optional<Size> first = size_after(step.members.at(0), size);
    const auto agrees = [&](const Step& member) { return size_after(member, size) == first; };
    return std::all_of(step.members.begin() + 1, step.members.end(), agrees) ? first : std::nullopt;
  }
  if (step.kind == kFitBucket && (size || step.buckets.size() == 1)) {
    return step.buckets.at(nearest_bucket(step.buckets, size.value_or(Size(1, 1))));
  }
  if (!size || step.expands || step.kind == kRandomResize || step.kind == kShortestSize || step.kind == kScaleJitter) {
    return std::nullopt;
  }
  const auto [width, height] = *size;
  if (step.kind == kResize) return resized(step, width, height, step.short_side);
  if (step.kind != kPad) return size;
  const auto padded = [](int64_t side, int64_t more) { return std::min<int64_t>(side + more, INT32_MAX); };
  return Size(padded(width, step.border.left + step.border.right),
              padded(height, step.border.top + step.border.bottom));
}

}  // namespace

void draw(const Steps& steps, Size size, uint64_t key, int64_t max_pixels, Drawn& drawn) {
  drawn.edits.assign(1, Window(size.first, size.second));
  drawn.size = size, drawn.rectangles.clear(), drawn.moves.clear();
  Planner planner(drawn, max_pixels);
  for (const Step& step : steps) planner.apply(step, key);
}

std::optional<Size> size_after(const Steps& steps, std::optional<Size> size) {
  for (const Step& step : steps) size = size_after(step, size);
  return size;
}

size_t nearest_bucket(std::span<const Size> buckets, Size size) {
  const auto apart = [](double a, double b) { return std::max(a, b) / std::min(a, b); };
  const auto distance = [&](Size bucket) {
    return std::pair(apart(1.0 * size.first * bucket.second, 1.0 * size.second * bucket.first),
                     apart(1.0 * size.first * size.second, 1.0 * bucket.first * bucket.second));
  };
  return std::ranges::min_element(buckets, {}, distance) - buckets.begin();
}

int channels_after(const Steps& steps, int channels) {
  return std::ranges::count(steps, Step::Kind::kOneChannel, &Step::kind) ? 1 : channels;
}

size_t count_rectangles(const Steps& steps) {
  return std::ranges::count(steps, Step::Kind::kReportErased, &Step::kind) +
         std::ranges::count(steps, Step::Kind::kReportExtent, &Step::kind);
}

}  // namespace pyloader
