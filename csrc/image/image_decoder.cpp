#include "image/image_decoder.h"

#include "image/resample.h"

namespace pyloader {
namespace {

constexpr size_t kMostKeptBytes = size_t{64} << 20;

// A thread's pictures, kept from one image to the next unless one was huge.
struct Scratch {
  Picture &current = pictures()[0], &next = pictures()[1];

  ~Scratch() {
    for (Picture& picture : pictures()) {
      if (picture.bytes.size() > kMostKeptBytes) Buffer(std::move(picture.bytes));
    }
  }

 private:
  static std::array<Picture, 2>& pictures() {
    thread_local std::array<Picture, 2> kept;
    return kept;
  }
};

bool is_transposed(int orientation) { return orientation >= 5; }

// From a window on the upright image to one on the stored image. A transposition is left to the canvas.
void unturn(Window& window, int orientation, int stored_width, int stored_height) {
  if (is_transposed(orientation)) std::swap(window.x, window.y);
  if (orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8) window.x.mirror(stored_width);
  if (orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7) window.y.mirror(stored_height);
}

RowDecoder::Shape shape_of(const ImageDecoder::Options& options, Size size) {
  if (options.channels_last) return {size.second, size.first, options.channels};
  return {options.channels, size.second, size.first};
}

std::optional<RowDecoder::Shape> fixed_shape(const ImageDecoder::Options& options) {
  const std::optional<Size> size = size_after(options.steps, options.stored_size);
  return size ? std::optional(shape_of(options, *size)) : std::nullopt;
}

}  // namespace

ImageDecoder::ImageDecoder(Options options, DType byte)
    : RowDecoder({Path{}}, {Output{byte, fixed_shape(options)}}), options_(std::move(options)) {}

// Of the DCT scales, only halving has vector code in libjpeg-turbo; those in between are slower than the full size.
Region ImageDecoder::choose_region(Window& window) const {
  int shrink = 1;
  if (options_.dct_scaling && window.antialias && window.filter >= Filter::kBilinear) {
    while (shrink < 8 && 2 * shrink <= std::min(window.x.scale, window.y.scale)) shrink *= 2;
  }
  window.x.shrink(shrink), window.y.shrink(shrink);
  const auto [left, right] = reach(window.x, window);
  const auto [top, bottom] = reach(window.y, window);
  return {shrink, left, right, top, bottom};
}

void ImageDecoder::decode(std::span<const Value> values, uint64_t key, const Allocate& allocate) const {
  const Value file = values[0];
  Scratch scratch;
  Picture &picture = scratch.current, &next = scratch.next;
  std::vector<ImageStage> stages;
  bool transposed = false;
  Region region;
  const auto choose = [&](int width, int height, int orientation) {
    transposed = is_transposed(orientation);
    stages = plan_stages(options_.steps, transposed ? height : width, transposed ? width : height, key,
                         options_.decode.max_pixels);
    unturn(stages[0].window, orientation, width, height);
    return region = choose_region(stages[0].window);
  };
  if (int left = 0; decode_jpeg(file, options_.decode, choose, picture, left)) {
    Window& window = stages[0].window;
    window.x.low = region.left, window.x.high = region.right, window.y.low = region.top, window.y.high = region.bottom;
    window.x.shift(left), window.y.shift(region.top);
  } else {
    if (!decode_png(file, options_.decode, picture)) {
      if (!options_.other_formats) throw DataError("it is neither a JPEG nor a PNG");
      options_.other_formats(file, picture);
    }
    stages = plan_stages(options_.steps, picture.width, picture.height, key, options_.decode.max_pixels);
  }

  for (const ImageStage& stage : stages) {
    const Window& window = stage.window;
    const Size size = transposed ? Size(window.y.size, window.x.size) : Size(window.x.size, window.y.size);
    const ptrdiff_t width = size.first, channels = options_.channels, bytes = picture.pixel_bytes;
    Canvas canvas;
    if (&stage != &stages.back()) {
      next.resize(size.first, size.second, bytes);
      canvas = {next.row(0), static_cast<int>(bytes), bytes, width * bytes, 1};
    } else if (uint8_t* target = allocate(0, shape_of(options_, size)); options_.channels_last) {
      canvas = {target, options_.channels, channels, width * channels, 1};
    } else {
      canvas = {target, options_.channels, 1, width, width * size.second};
    }
    if (std::exchange(transposed, false)) std::swap(canvas.x_stride, canvas.y_stride);
    resample(picture, window, canvas);
    if (&stage == &stages.back()) return;
    stage.border.any() ? add_border(next, stage.border, picture) : std::swap(picture, next);
  }
}

}  // namespace pyloader
