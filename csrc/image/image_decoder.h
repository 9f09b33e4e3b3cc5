#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "gather/row_decoder.h"
#include "image/image_source.h"
#include "image/render.h"
#include "image/steps.h"

namespace pyloader {

// Decodes an image once, and applies each view's steps to it, straight into the batch.
//
// There is an output for each view. If any steps report rectangles for the device to work on, a last output has those
// of all views, each as the int64s top, left, height, width and a random number.
class ImageDecoder final : public RowDecoder {
 public:
  struct Options {
    ImageSource source;
    std::vector<Steps> views = {{}};
    bool dct_scaling = true, channels_last = false;
    DType dtype = {}, rectangle_dtype = {'i', 8};
    // Set for a mask: its image, whose size it must have. With one channel, it then has no dimension for that.
    std::optional<ImageSource> leader = {};
    bool wide_fill = false;  // Whether the steps fill a mask with a label that is not a byte.
  };

  explicit ImageDecoder(Options options);

  void decode(std::span<const Value> values, uint64_t key, const Allocate& allocate) const override;

  bool needs_measuring() const override;
  size_t measure(std::span<const Value> values, uint64_t key) const override;

  // A palette's indices may be labels. So a field that is assumed to be colours is refused if it has more palettes than
  // images in full colour. A GIF among photographs is decoded as they are.
  bool wants_review() const override { return palettes_ahead_ > 0 && !reviewed_; }
  void review(std::span<const Buffer> files) const override;

 private:
  struct Scratch;

  Pixels read(std::span<const Value> values, uint64_t key, Scratch& scratch) const;
  void check_against_leader(std::span<const Value> values, Size size, int orientation) const;
  Region choose_region(std::span<Drawn> views) const;
  void render_labels(const Pixels& pixels, const Drawn& drawn, uint8_t* target, Buffer& memory) const;

  Options options_;
  mutable std::atomic<int64_t> palettes_ahead_ = 0;  // Among the images so far.
  mutable std::atomic<bool> reviewed_ = false;
};

// From a window on the upright image to one on the stored image. A transposition is left to the canvas.
void unturn(Window& window, int orientation, int stored_width, int stored_height);

inline constexpr size_t kRectangleNumbers = 5;  // For each.
void write_rectangles(std::span<const Patch> rectangles, uint8_t* target);

}  // namespace pyloader
