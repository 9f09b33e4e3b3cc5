#pragma once

#include "gather/row_decoder.h"
#include "image/image_source.h"
#include "image/steps.h"

namespace pyloader {

// Reads only an image's header, and draws its steps again. It gives four int64s: the top and left of the crop that
// FitBucket makes, if there is one, and the image's own height and width.
class HeaderDecoder final : public RowDecoder {
 public:
  HeaderDecoder(ImageSource image, Steps steps, DType int64)
      : RowDecoder(image.columns, {{int64, Shape{4}}}), image_(std::move(image)), steps_(std::move(steps)) {}

  void decode(std::span<const Value> values, uint64_t key, const Allocate& allocate) const override;
  bool seeks() const override { return image_.axes.empty(); }

 private:
  Size measure_file(const Value& file) const;

  ImageSource image_;
  Steps steps_;
};

}  // namespace pyloader
