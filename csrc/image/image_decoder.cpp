#include "image/image_decoder.h"

#include <algorithm>

#include "chunk/cast.h"
#include "image/resample.h"

namespace pyloader {
namespace {

using Options = ImageDecoder::Options;

Window& first_window(Drawn& drawn) { return std::get<Window>(drawn.edits[0]); }

RowDecoder::Shape shape_of(const Options& options, int channels, Size size) {
  if (options.leader && channels == 1) return {size.second, size.first};
  if (options.channels_last) return {size.second, size.first, channels};
  return {channels, size.second, size.first};
}

std::vector<RowDecoder::Path> inputs_of(const Options& options) {
  std::vector<RowDecoder::Path> paths = options.source.columns;
  if (options.leader) paths.insert(paths.end(), options.leader->columns.begin(), options.leader->columns.end());
  return paths;
}

std::vector<RowDecoder::Output> outputs_of(const Options& options) {
  const std::optional<Size> stored = options.leader ? options.leader->size : options.source.size;
  std::vector<RowDecoder::Output> outputs;
  int64_t rectangles = 0;
  for (const Steps& steps : options.views) {
    const std::optional<Size> size = size_after(steps, stored);
    const int channels = channels_after(steps, options.source.channels);
    outputs.push_back({options.dtype, size ? std::optional(shape_of(options, channels, *size)) : std::nullopt});
    rectangles += count_rectangles(steps);
  }
  if (rectangles) outputs.push_back({options.rectangle_dtype, RowDecoder::Shape{rectangles, kRectangleNumbers}});
  return outputs;
}

int palette_vote(Content content) { return (content == Content::kPalette) - (content == Content::kColours); }

std::string text_of(Size size) { return std::to_string(size.first) + " x " + std::to_string(size.second); }

}  // namespace

// A thread's memory, kept from one image to the next unless one was huge.
struct ImageDecoder::Scratch {
  Picture picture;
  Buffer array, wide, labels;
  std::vector<Drawn> views;
  Size size;
};

ImageDecoder::ImageDecoder(Options options)
    : RowDecoder(inputs_of(options), outputs_of(options)), options_(std::move(options)) {}

// Of the DCT scales, only halving has vector code in libjpeg-turbo; those in between are slower than the full size.
Region ImageDecoder::choose_region(std::span<Drawn> views) const {
  Region region{options_.dct_scaling ? 8 : 1, INT32_MAX, 0, INT32_MAX, 0};
  for (Drawn& view : views) {
    const Window& window = first_window(view);
    const double most =
        window.antialias && window.filter >= Filter::kBilinear ? std::min(window.x.scale, window.y.scale) : 1;
    while (region.shrink > std::max(most, 1.0)) region.shrink /= 2;
  }
  for (Drawn& view : views) {
    Window& window = first_window(view);
    for (Axis* axis : {&window.x, &window.y}) {
      axis->shrink(region.shrink);
      std::tie(axis->low, axis->high) = reach(*axis, window);
    }
    region.left = std::min(region.left, window.x.low), region.right = std::max(region.right, window.x.high);
    region.top = std::min(region.top, window.y.low), region.bottom = std::max(region.bottom, window.y.high);
  }
  return region;
}

void ImageDecoder::check_against_leader(std::span<const Value> values, Size size, int orientation) const {
  const ImageSource::Header image = options_.leader->measure(values.subspan(options_.source.columns.size()));
  if (options_.leader->exif_by_source && image.orientation != orientation) {
    const bool size_tells = is_transposed(image.orientation) && orientation == 1 && size.first != size.second;
    if (!size_tells || image.size != size) refuse_turned();
  }
  if (image.size != size) {
    throw StepError("the mask has " + text_of(size) + " pixels, and its image " + text_of(image.size));
  }
}

void ImageDecoder::review(std::span<const Buffer> files) const {
  int palettes_ahead = 0;
  for (const Buffer& file : files) {
    try {
      const Value value(file.data(), file.size());
      palettes_ahead += palette_vote(options_.source.measure({&value, 1}).content);
    } catch (const DataError&) {  // Its own batch reports it.
    }
  }
  if (palettes_ahead > 0) {
    throw StepError(
        "its images have palettes, and may be labels or colours. Start its transforms with Mask(of=...) or Decode('P') "
        "for the labels, or with Decode('RGB') for the colours");
  }
  reviewed_ = true;
}

// Also draws for each view.
Pixels ImageDecoder::read(std::span<const Value> values, uint64_t key, Scratch& scratch) const {
  const ImageSource& source = options_.source;
  const std::span<Drawn> views = std::span(scratch.views).first(options_.views.size());
  const auto draw_all = [&](int width, int height, int orientation) {
    scratch.size = {width, height};
    if (options_.leader) check_against_leader(values, scratch.size, orientation);
    for (size_t i = 0; i < views.size(); ++i)
      draw(options_.views[i], scratch.size, key, source.decode.max_pixels, views[i]);
  };
  Pixels pixels;
  if (!source.axes.empty()) {
    pixels.planes = source.read_array(values, scratch.array);
    draw_all(pixels.planes.width, pixels.planes.height, 1);
    return pixels;
  }

  Region region;
  const auto choose = [&](int width, int height, int orientation) {
    (pixels.transposed = is_transposed(orientation)) ? draw_all(height, width, orientation)
                                                     : draw_all(width, height, orientation);
    for (Drawn& view : views) unturn(first_window(view), orientation, width, height);
    return region = choose_region(views);
  };
  Picture& picture = scratch.picture;
  const DecodeOptions decode = source.options_for(values[0]);
  if (int left = 0; decode_jpeg(values[0], decode, choose, picture, left)) {
    for (Drawn& view : views) first_window(view).x.shift(left), first_window(view).y.shift(region.top);
  } else {
    source.decode_whole(values[0], decode, picture);
    draw_all(picture.width, picture.height, picture.orientation);
  }
  if (source.assumes_colours) palettes_ahead_ += palette_vote(picture.content);
  pixels.picture = &picture;
  pixels.planes.channels = source.decode.mode == Mode::kLabels ? picture.pixel_bytes : source.channels;
  return pixels;
}

// Labels that a byte cannot hold go through the steps as four channels, which picking pixels keeps together.
void ImageDecoder::render_labels(const Pixels& pixels, const Drawn& drawn, uint8_t* target, Buffer& memory) const {
  const bool wide = pixels.planes.channels > options_.source.channels;
  const Planes labels = planes_in(memory, drawn.size, pixels.planes.channels);
  render(pixels, drawn.edits, labels, wide);
  find_cast(wide ? DType{'i', 4} : DType{}, options_.dtype)(labels.data, target,
                                                            labels.pixels() * options_.source.channels);
}

bool ImageDecoder::needs_measuring() const {
  const auto fits_bucket = [](const Steps& steps) {
    return std::ranges::count(steps, Step::Kind::kFitBucket, &Step::kind) > 0;
  };
  return !std::ranges::all_of(options_.views, fits_bucket) &&
         !std::ranges::all_of(outputs, [](const Output& output) { return output.shape.has_value(); });
}

size_t ImageDecoder::measure(std::span<const Value> values, uint64_t key) const {
  const ImageSource& source = options_.source;
  const Size size = source.measure(values).size;
  size_t elements = 0;
  Drawn drawn;
  for (const Steps& steps : options_.views) {
    draw(steps, size, key, source.decode.max_pixels, drawn);
    elements += static_cast<size_t>(drawn.size.first) * drawn.size.second * channels_after(steps, source.channels);
  }
  return elements * options_.dtype.size;
}

void ImageDecoder::decode(std::span<const Value> values, uint64_t key, const Allocate& allocate) const {
  thread_local Scratch kept;
  const auto trim = [](Scratch* one) { drop_if_huge(one->picture.bytes, one->array, one->wide, one->labels); };
  const std::unique_ptr<Scratch, decltype(trim)> scratch(&kept);
  const size_t count = options_.views.size();
  if (scratch->views.size() < count) scratch->views.resize(count);
  Pixels pixels = read(values, key, *scratch);
  if (options_.wide_fill && pixels.planes.channels == 1) {
    const Planes wide = planes_in(scratch->wide, scratch->size, 4);
    std::memcpy(wide.data, pixels.picture ? pixels.picture->row(0) : pixels.planes.data, wide.pixels());
    std::memset(wide.plane(1), 0, 3 * wide.pixels());
    pixels = {nullptr, false, wide};
  }
  uint8_t* rectangles = count < outputs.size() ? allocate(count, *outputs[count].shape) : nullptr;
  for (size_t i = 0; i < count; ++i) {
    const Drawn& drawn = scratch->views[i];
    const int channels = channels_after(options_.views[i], options_.source.channels);
    uint8_t* const target = allocate(i, shape_of(options_, channels, drawn.size));
    if (options_.leader) {
      render_labels(pixels, drawn, target, scratch->labels);
    } else {
      render(pixels, drawn.edits, {target, drawn.size.first, drawn.size.second, channels}, options_.channels_last);
    }
    if (rectangles)
      write_rectangles(drawn.rectangles,
                       std::exchange(rectangles, rectangles + drawn.rectangles.size() * kRectangleNumbers * 8));
  }
}

void unturn(Window& window, int orientation, int stored_width, int stored_height) {
  if (is_transposed(orientation)) std::swap(window.x, window.y);
  if (orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8) window.x.mirror(stored_width);
  if (orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7) window.y.mirror(stored_height);
}

void write_rectangles(std::span<const Patch> rectangles, uint8_t* target) {
  for (const Patch& rectangle : rectangles) {
    const int64_t numbers[kRectangleNumbers] = {rectangle.top, rectangle.left, rectangle.height, rectangle.width,
                                                static_cast<int64_t>(rectangle.noise_key >> 1)};
    std::memcpy(std::exchange(target, target + sizeof numbers), numbers, sizeof numbers);
  }
}

}  // namespace pyloader
