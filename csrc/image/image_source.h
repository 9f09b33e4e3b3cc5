#pragma once

#include <functional>
#include <optional>
#include <string>

#include "gather/row_decoder.h"
#include "image/codecs.h"
#include "image/planes.h"

namespace pyloader {

// How a row holds a picture: as a file, or as an array.
struct ImageSource {
  using Values = std::span<const RowDecoder::Value>;

  std::vector<RowDecoder::Path> columns = {{}};  // For an array of any shape, the shape's and the elements'.
  DecodeOptions decode = {};
  int channels = 3;
  std::optional<Size> size = {};  // If the schema fixes it.
  // For what the native codecs leave: it fills the picture, turned upright if that was asked for.
  std::function<void(std::span<const uint8_t> file, const DecodeOptions&, Picture& picture)> other_formats = {};

  std::string axes = {};         // An array's: "HWC", "CHW" or "HW".
  RowDecoder::Shape shape = {};  // With -1 for an extent that varies.
  DType elements = {};

  bool exif_by_source = false;   // No Decode says whether to follow EXIF, so each row's source does.
  bool assumes_colours = false;  // Neither the schema nor a Decode gives a mode.

  struct Header {
    Size size;  // As it is shown.
    int orientation = 1;
    Content content = Content::kColours;
  };

  // Without decoding it.
  Header measure(Values values) const;
  // The same from the start of a file, if that is enough.
  std::optional<Size> measure_start(const RowDecoder::Value& start) const;
  DecodeOptions options_for(const RowDecoder::Value& file) const;
  // For a file that `decode_jpeg` has left.
  void decode_whole(std::span<const uint8_t> file, const DecodeOptions& options, Picture& picture) const;
  // The result must not be written to. Labels that are not bytes come as the four planes of 32-bit integers.
  Planes read_array(Values values, Buffer& memory) const;
};

// For a mask or boxes whose image is turned, when nothing says whether they were drawn before that or after.
[[noreturn]] void refuse_turned();

}  // namespace pyloader
