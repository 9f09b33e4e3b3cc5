// torchvision's geometric transforms, as changes to a Window. Their draws are part of what a resumed job relies on.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "image/picture.h"
#include "image/window.h"

namespace pyloader {

enum class Edge { kConstant, kEdge, kReflect, kSymmetric };

struct Border {
  int left = 0, top = 0, right = 0, bottom = 0;
  Edge edge = Edge::kConstant;
  std::array<uint8_t, 4> fill{};

  bool any() const { return left || top || right || bottom; }
};

struct Step {
  enum class Kind { kResize, kCenterCrop, kRandomCrop, kRandomResizedCrop, kFlip } kind;
  int width = 0, height = 0;
  int short_side = 0, long_side = 0;  // For a kResize that keeps the aspect ratio. 0 for no such demand.
  Filter filter = Filter::kBilinear;
  bool antialias = true, pad_if_needed = false;
  std::array<double, 2> scale{}, ratio{};
  double chance = 0;
  Border border{};
};

// One pass over the pixels: a window on the result of the stage before, then a border around that.
struct ImageStage {
  Window window;
  Border border{};
};

// Draws by `key`, and fuses as many steps into each stage as it can. Most lists of steps give one stage.
std::vector<ImageStage> plan_stages(const std::vector<Step>& steps, int width, int height, uint64_t key,
                                    int64_t max_pixels);

// The width and height that the steps give to every image of this size, or of any size.
using Size = std::pair<int, int>;
std::optional<Size> size_after(const std::vector<Step>& steps, std::optional<Size> size);

void add_border(const Picture& source, const Border& border, Picture& target);

}  // namespace pyloader
