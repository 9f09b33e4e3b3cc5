#include "image/image_source.h"

#include <algorithm>

#include "chunk/cast.h"
#include "image/edits.h"
#include "image/ppm.h"

namespace pyloader {
namespace {

bool measure_jpeg(std::span<const uint8_t> file, const DecodeOptions& options, Picture& picture) {
  const auto note = [&](int width, int height, int orientation) {
    std::tie(picture.width, picture.height) = is_transposed(orientation) ? Size(height, width) : Size(width, height);
    return Region{};
  };
  int left;
  return decode_jpeg(file, options, note, picture, left);
}

}  // namespace

void refuse_turned() {
  throw StepError(
      "it may not line up with its image, because of an EXIF orientation. Start the image's transforms with "
      "Decode(exif=True) if it was drawn on the upright image, or with Decode(exif=False) if on the stored pixels");
}

DecodeOptions ImageSource::options_for(const RowDecoder::Value& file) const {
  DecodeOptions options = decode;
  options.exif |= exif_by_source && file.upright;
  return options;
}

std::optional<Size> ImageSource::measure_start(const RowDecoder::Value& start) const {
  const DecodeOptions options{Mode::kRgb, options_for(start).exif, decode.max_pixels, true};
  try {
    // A PNG may have its EXIF at its end.
    Picture picture;
    if (measure_jpeg(start, options, picture) || (!options.exif && decode_png(start, options, picture))) {
      return Size(picture.width, picture.height);
    }
  } catch (const DataError&) {
  }
  return std::nullopt;
}

ImageSource::Header ImageSource::measure(Values values) const {
  if (axes.empty()) {
    const DecodeOptions options{Mode::kRgb, options_for(values[0]).exif, decode.max_pixels, true};
    Picture picture;
    if (!measure_jpeg(values[0], options, picture)) decode_whole(values[0], options, picture);
    return {{picture.width, picture.height}, picture.orientation, picture.content};
  }
  int64_t extents[3] = {1, 1, 1};
  const uint64_t count = values[columns.size() - 1].size() / elements.size;
  if (columns.size() == 1) {
    std::ranges::copy(shape, extents);
    if (extents[0] < 0) extents[0] = count / std::max<int64_t>(1, extents[1] * extents[2]);
  } else if (values[0].size() == 8 * axes.size()) {
    std::memcpy(extents, values[0].data(), values[0].size());
  } else {
    throw StepError("its array does not have the dimensions " + axes);
  }
  const int64_t width = extents[axes.find('W')], height = extents[axes.find('H')];
  check_pixels(width, height, decode.max_pixels);
  if (extents[std::min<size_t>(axes.find('C'), 2)] != channels ||
      count != static_cast<uint64_t>(width * height * channels)) {
    throw DataError("its array's shape does not match its elements");
  }
  return {Size(width, height)};
}

void ImageSource::decode_whole(std::span<const uint8_t> file, const DecodeOptions& options, Picture& picture) const {
  if (decode_png(file, options, picture) || decode_ppm(file, options, picture)) return;
  if (!other_formats) throw DataError("it is neither a JPEG nor a PNG");
  other_formats(file, options, picture);
}

Planes ImageSource::read_array(Values values, Buffer& memory) const {
  const RowDecoder::Value data = values[columns.size() - 1];
  const bool is_bytes = elements.size == 1 && elements.kind != 'i';
  const Size found = measure(values).size;
  if (is_bytes && axes != "HWC") return {const_cast<uint8_t*>(data.data()), found.first, found.second, channels};
  const Planes planes = planes_in(memory, found, is_bytes ? channels : 4);
  if (is_bytes) return split(data.data(), channels, planes), planes;
  std::vector<double> exact(planes.pixels());
  find_cast(elements, {'f', 8})(data.data(), reinterpret_cast<uint8_t*>(exact.data()), exact.size());
  std::vector<int32_t> labels(exact.size());
  for (size_t i = 0; i < exact.size(); ++i) {
    if (!(exact[i] >= INT32_MIN && exact[i] <= INT32_MAX) || (labels[i] = exact[i]) != exact[i]) {
      throw StepError("it has the label " + std::to_string(exact[i]) + ", which is not an integer of 32 bits");
    }
  }
  split(reinterpret_cast<const uint8_t*>(labels.data()), 4, planes);
  return planes;
}

}  // namespace pyloader
