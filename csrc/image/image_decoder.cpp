#include "image/image_decoder.h"

#include <algorithm>

#include "chunk/cast.h"
#include "image/resample.h"

namespace pyloader {
namespace {

using Options = ImageDecoder::Options;

constexpr size_t kMarkNumbers = 5;

Window& first_window(Drawn& drawn) { return std::get<Window>(drawn.edits[0]); }

// From a window on the upright image to one on the stored image. A transposition is left to the canvas.
void unturn(Window& window, int orientation, int stored_width, int stored_height) {
  if (is_transposed(orientation)) std::swap(window.x, window.y);
  if (orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8) window.x.mirror(stored_width);
  if (orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7) window.y.mirror(stored_height);
}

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
  int64_t marks = 0;
  for (const Steps& steps : options.views) {
    const std::optional<Size> size = size_after(steps, stored);
    const int channels = channels_after(steps, options.source.channels);
    outputs.push_back({options.dtype, size ? std::optional(shape_of(options, channels, *size)) : std::nullopt});
    marks += count_marks(steps);
  }
  if (marks) outputs.push_back({options.mark_dtype, RowDecoder::Shape{marks, kMarkNumbers}});
  return outputs;
}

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

// Also draws for each view.
Pixels ImageDecoder::read(std::span<const Value> values, uint64_t key, Scratch& scratch) const {
  const ImageSource& source = options_.source;
  const std::span<Drawn> views = std::span(scratch.views).first(options_.views.size());
  const auto draw_all = [&](int width, int height) {
    scratch.size = {width, height};
    if (const auto& leader = options_.leader) {
      if (const Size size = leader->measure(values.subspan(source.columns.size())); size != scratch.size) {
        throw StepError("the mask has " + text_of(scratch.size) + " pixels, and its image " + text_of(size));
      }
    }
    for (size_t i = 0; i < views.size(); ++i)
      draw(options_.views[i], scratch.size, key, source.decode.max_pixels, views[i]);
  };
  Pixels pixels;
  if (!source.axes.empty()) {
    pixels.planes = source.read_array(values, scratch.array);
    draw_all(pixels.planes.width, pixels.planes.height);
    return pixels;
  }

  Region region;
  const auto choose = [&](int width, int height, int orientation) {
    (pixels.transposed = is_transposed(orientation)) ? draw_all(height, width) : draw_all(width, height);
    for (Drawn& view : views) unturn(first_window(view), orientation, width, height);
    return region = choose_region(views);
  };
  Picture& picture = scratch.picture;
  if (int left = 0; decode_jpeg(values[0], source.decode, choose, picture, left)) {
    for (Drawn& view : views) first_window(view).x.shift(left), first_window(view).y.shift(region.top);
  } else {
    source.decode_whole(values[0], source.decode, picture);
    draw_all(picture.width, picture.height);
  }
  pixels.picture = &picture;
  pixels.planes.channels = source.decode.mode == Mode::kLabels ? picture.pixel_bytes : source.channels;
  return pixels;
}

// Labels that a byte cannot hold go through the steps as four channels, which picking pixels keeps together.
void ImageDecoder::render_labels(const Pixels& pixels, const Drawn& drawn, uint8_t* target, Buffer& memory) const {
  const bool wide = pixels.planes.channels > options_.source.channels;
  const Planes labels = planes_in(memory, drawn.size, pixels.planes.channels);
  render(pixels, drawn.edits, labels, wide);
  const DType dtype = options_.dtype;
  const size_t count = labels.pixels() * options_.source.channels;
  if ((dtype.kind == 'i' || dtype.kind == 'u') && (wide || (dtype.kind == 'i' && dtype.size == 1))) {
    const int64_t top = int64_t{1} << std::min(8 * dtype.size - (dtype.kind == 'i'), 32);
    for (size_t i = 0; i < count; ++i) {
      const int32_t label = wide ? load_unaligned<int32_t>(labels.data + 4 * i) : labels.data[i];
      if (label >= top || label < (dtype.kind == 'i' ? -top : 0)) {
        throw StepError("it has the label " + std::to_string(label) +
                        ", which the mask's dtype cannot hold. Add a Cast to a wider one");
      }
    }
  }
  find_cast(wide ? DType{'i', 4} : DType{}, dtype)(labels.data, target, count);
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
  uint8_t* marks = count < outputs.size() ? allocate(count, *outputs[count].shape) : nullptr;
  for (size_t i = 0; i < count; ++i) {
    const Drawn& drawn = scratch->views[i];
    const int channels = channels_after(options_.views[i], options_.source.channels);
    uint8_t* const target = allocate(i, shape_of(options_, channels, drawn.size));
    if (options_.leader) {
      render_labels(pixels, drawn, target, scratch->labels);
    } else {
      render(pixels, drawn.edits, {target, drawn.size.first, drawn.size.second, channels}, options_.channels_last);
    }
    if (marks) write_marks(drawn.marks, std::exchange(marks, marks + drawn.marks.size() * kMarkNumbers * 8));
  }
}

void write_marks(std::span<const Patch> marks, uint8_t* target) {
  for (const Patch& mark : marks) {
    const int64_t numbers[kMarkNumbers] = {mark.top, mark.left, mark.height, mark.width,
                                           static_cast<int64_t>(mark.noise_key >> 1)};
    std::memcpy(std::exchange(target, target + sizeof numbers), numbers, sizeof numbers);
  }
}

}  // namespace pyloader
