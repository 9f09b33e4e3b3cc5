#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "gather/row_decoder.h"
#include "image/codecs.h"
#include "image/steps.h"

namespace pyloader {

// Decodes an image and applies its transforms, straight into the batch.
class ImageDecoder final : public RowDecoder {
 public:
  struct Options {
    DecodeOptions decode;
    int channels = 3;
    bool dct_scaling = true, channels_last = false;
    std::optional<Size> stored_size = {};  // If the schema fixes it.
    std::vector<Step> steps = {};
    // For what the native codecs leave: it fills the picture, turned upright if that was asked for.
    std::function<void(std::span<const uint8_t> file, Picture& picture)> other_formats = {};
  };

  explicit ImageDecoder(Options options) : options_(std::move(options)) {}

  std::optional<Shape> fixed_shape() const override;
  void decode(std::span<const uint8_t> file, uint64_t key, const Allocate& allocate) const override;

 private:
  Shape shape_of(Size size) const;
  Region choose_region(Window& window) const;

  Options options_;
};

}  // namespace pyloader
