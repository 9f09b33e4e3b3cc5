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

  // Its input is the field itself, and its output is of the dtype `byte`.
  explicit ImageDecoder(Options options, DType byte = {});

  void decode(std::span<const Value> values, uint64_t key, const Allocate& allocate) const override;

 private:
  Region choose_region(Window& window) const;

  Options options_;
};

}  // namespace pyloader
