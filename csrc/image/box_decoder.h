#pragma once

#include "gather/row_decoder.h"
#include "image/image_source.h"
#include "image/steps.h"

namespace pyloader {

// Takes boxes through their image's steps, and gives those that are left, or else their entries in another column.
class BoxDecoder final : public RowDecoder {
 public:
  enum class Format { kCorners, kCornerAndSize, kCentreAndSize };

  struct Column {
    Path path;
    DType dtype;
    Shape entry;  // The shape of what one box has.
  };

  struct Options {
    ImageSource image;
    Steps steps;
    Column boxes;
    Format format;
    std::optional<Column> labels;
    DType dtype;              // The output's.
    bool normalized = false;  // Whether boxes are fractions of the image, and not pixels.
  };

  explicit BoxDecoder(Options options);

  void decode(std::span<const Value> values, uint64_t key, const Allocate& allocate) const override;

 private:
  Options options_;
};

}  // namespace pyloader
