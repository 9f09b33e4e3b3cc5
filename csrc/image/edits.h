// What is done to an image's pixels once everything has been drawn. The results follow torchvision's on tensors.
#pragma once

#include <array>
#include <optional>
#include <variant>

#include "image/planes.h"
#include "image/window.h"

namespace pyloader {

using Colour = std::array<uint8_t, 4>;

enum class Edge { kConstant, kEdge, kReflect, kSymmetric };

// The source pixel for one that may lie outside, or -1 for the fill.
int inside(int at, int size, Edge edge);

struct Border {
  int left = 0, top = 0, right = 0, bottom = 0;
  Edge edge = Edge::kConstant;
  Colour fill{};

  bool any() const { return left || top || right || bottom; }
};

struct Warp {
  std::array<double, 6> to_source;  // Two rows. Both pictures have their origin in their centre.
  Size size;
  bool bilinear = false;
  std::optional<Colour> fill = {};
};

// Changes each pixel where it is.
struct Tone {
  enum class Kind {
    kBrightness,
    kContrast,
    kSaturation,
    kHue,
    kGrey,
    kPosterize,
    kSolarize,
    kAutocontrast,
    kEqualize,
  } kind;
  double amount = 0;
};

struct Blur {
  Size kernel;
  double sigma;
};

struct Sharpen {
  double factor;
};

struct OneChannel {};

struct Patch {
  int top = 0, left = 0, height = 0, width = 0;
  std::optional<Colour> fill = {};  // Else noise.
  uint64_t noise_key = 0;
};

using Edit = std::variant<Window, Border, Warp, Tone, Blur, Sharpen, OneChannel, Patch>;

// The pixels of `source`, as if it had this border, that a window shows which does not resample.
void place(const Planes& source, const Border& border, const Window& window, const Planes& target);
// From and to pixels of `pixel_bytes`, whose channels lie side by side.
void split(const uint8_t* pixels, int pixel_bytes, const Planes& target);
void join(const Planes& source, uint8_t* pixels, int pixel_bytes);
void erase(const Patch& patch, const Planes& planes);

void warp(const Planes& source, const Warp& warp, const Planes& target);

// For one channel or three.
void adjust(const Tone& tone, const Planes& planes);
void to_one_channel(const Planes& source, const Planes& target);
void sharpen(const Planes& source, double factor, const Planes& target);

void blur(const Planes& source, const Blur& blur, const Planes& target);

}  // namespace pyloader
