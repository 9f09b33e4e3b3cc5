#include "image/steps.h"

#include <algorithm>
#include <cmath>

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

 private:
  uint64_t key_, count_ = 0;
};

// Halves go to the even number, as in Python.
int rounded(double value) { return static_cast<int>(std::nearbyint(std::min(value, 2e9))); }

Size resized(const Step& step, int width, int height) {
  if (step.width) return {step.width, step.height};
  const int64_t small = std::min(width, height), large = std::max(width, height);
  int64_t short_side = step.short_side, long_side = short_side * large / small;
  if (step.long_side && (!short_side || long_side > step.long_side)) {
    short_side = short_side ? step.long_side * short_side / long_side : step.long_side * small / large;
    long_side = step.long_side;
  }
  const Size sides(std::max<int64_t>(short_side, 1), std::min<int64_t>(long_side, INT32_MAX));
  return width <= height ? sides : Size(sides.second, sides.first);
}

class Planner {
 public:
  Planner(int width, int height, int64_t max_pixels) : stages{{Window(width, height)}}, max_pixels_(max_pixels) {}

  void apply(const Step& step, Draws draws) {
    switch (step.kind) {
      case Step::Kind::kResize:
        return resize(step, resized(step, width(), height()));
      case Step::Kind::kCenterCrop: {
        const int wide = std::max(0, step.width - width()), high = std::max(0, step.height - height());
        pad({wide / 2, high / 2, (wide + 1) / 2, (high + 1) / 2});
        return crop(rounded((width() - step.width) / 2.0), rounded((height() - step.height) / 2.0), step.width,
                    step.height);
      }
      case Step::Kind::kRandomCrop:
        return random_crop(step, draws);
      case Step::Kind::kRandomResizedCrop:
        random_area(step, draws);
        return resize(step, {step.width, step.height});
      case Step::Kind::kFlip:
        window().x.flipped ^= draws.uniform(0, 1) < step.chance;
    }
  }

  std::vector<ImageStage> stages;

 private:
  Window& window() { return stages.back().window; }
  int width() { return window().x.size; }
  int height() { return window().y.size; }

  void crop(int left, int top, int new_width, int new_height) {
    window().x.crop(left, new_width), window().y.crop(top, new_height);
  }

  void resize(const Step& step, Size size) {
    check_pixels(size.first, size.second, max_pixels_);
    if (window().resamples()) stages.push_back({Window(width(), height())});
    window().filter = step.filter, window().antialias = step.antialias;
    window().x.resize(size.first), window().y.resize(size.second);
  }

  void pad(Border border) {
    if (!border.any()) return;
    const int64_t wide = int64_t{width()} + border.left + border.right,
                  high = int64_t{height()} + border.top + border.bottom;
    check_pixels(wide, high, max_pixels_);
    stages.back().border = border;
    stages.push_back({Window(wide, high)});
  }

  void random_crop(const Step& step, Draws& draws) {
    pad(step.border);
    const int wide = std::max(0, step.width - width()), high = std::max(0, step.height - height());
    if ((wide || high) && !step.pad_if_needed) {
      throw DataError("an image of " + std::to_string(width()) + " x " + std::to_string(height()) +
                      " pixels is smaller than its RandomCrop. Pass pad_if_needed=True, or Resize it first");
    }
    pad({wide, high, wide, high, step.border.edge, step.border.fill});
    const int top = draws.up_to(height() - step.height);
    crop(draws.up_to(width() - step.width), top, step.width, step.height);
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

  int64_t max_pixels_;
};

// The source pixel for one that may lie outside, or -1 for the fill.
int inside(int at, int size, Edge edge) {
  if (at >= 0 && at < size) return at;
  if (edge == Edge::kConstant) return -1;
  if (edge == Edge::kEdge || size == 1) return std::clamp(at, 0, size - 1);
  const int64_t period = 2 * int64_t{size} - (edge == Edge::kReflect ? 2 : 0), phase = (at % period + period) % period;
  return static_cast<int>(phase < size ? phase : period - phase - (edge == Edge::kSymmetric));
}

}  // namespace

std::vector<ImageStage> plan_stages(const std::vector<Step>& steps, int width, int height, uint64_t key,
                                    int64_t max_pixels) {
  Planner planner(width, height, max_pixels);
  for (size_t i = 0; i < steps.size(); ++i) planner.apply(steps[i], Draws(derive(key, i)));
  return std::move(planner.stages);
}

std::optional<Size> size_after(const std::vector<Step>& steps, std::optional<Size> size) {
  for (const Step& step : steps) {
    if (step.width) {
      size = {step.width, step.height};
    } else if (size && step.kind == Step::Kind::kResize) {
      size = resized(step, size->first, size->second);
    }
  }
  return size;
}

void add_border(const Picture& source, const Border& border, Picture& target) {
  const int bytes = source.pixel_bytes;
  target.resize(source.width + border.left + border.right, source.height + border.top + border.bottom, bytes);
  for (int y = 0; y < target.height; ++y) {
    const int row = inside(y - border.top, source.height, border.edge);
    for (int x = 0; x < target.width; ++x) {
      if (row >= 0 && x == border.left) {
        std::memcpy(target.row(y) + static_cast<size_t>(x) * bytes, source.row(row), source.row_bytes());
        x += source.width - 1;
        continue;
      }
      const int column = inside(x - border.left, source.width, border.edge);
      const uint8_t* pixel =
          row < 0 || column < 0 ? border.fill.data() : source.row(row) + static_cast<size_t>(column) * bytes;
      std::memcpy(target.row(y) + static_cast<size_t>(x) * bytes, pixel, bytes);
    }
  }
}

}  // namespace pyloader
