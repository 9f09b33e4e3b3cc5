#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <string_view>

#include "bindings/core/bind.h"
#include "bindings/core/images.h"
#include "bindings/core/numbers.h"
#include "bindings/core/schema.h"
#include "image/box_decoder.h"
#include "image/header_decoder.h"
#include "image/image_decoder.h"

namespace pyloader {
namespace {

// `decode(file, size_only, exif)` gives a `Decoded` of pyloader/media/pillow_decoder.py, or why it cannot.
void decode_in_python(PyObject* decode, std::span<const uint8_t> file, const DecodeOptions& options, Picture& picture) {
  WithGil held;
  const py::bytes data(reinterpret_cast<const char*>(file.data()), file.size());
  const py::object result = call_back(decode, py::make_tuple(data, options.size_only, options.exif));
  if (py::isinstance<py::str>(result)) throw DataError(result.cast<std::string>());
  const auto [width, height, pixel_bytes, pixels, orientation, content] =
      result.cast<std::tuple<int, int, int, py::bytes, int, int>>();
  picture.orientation = orientation, picture.content = Content(content);
  const std::string_view bytes = pixels;
  picture.resize(width, height, pixel_bytes);
  if (bytes.size() != picture.row_bytes() * height) throw std::logic_error("Pillow gave pixels of an unexpected size");
  std::memcpy(picture.row(0), bytes.data(), bytes.size());
}

// Leaves `target` as it is if the dict lacks the key.
template <class T>
void read(const py::dict& spec, const char* key, T& target) {
  if (spec.contains(key)) target = spec[key].cast<T>();
}

// An enumeration travels as a name. These are in its order.
template <class T>
void read(const py::dict& spec, const char* key, T& target, std::initializer_list<std::string_view> names) {
  if (!spec.contains(key)) return;
  const auto found = std::ranges::find(names, spec[key].cast<std::string>());
  if (found == names.end()) throw std::invalid_argument(std::string("there is no such ") + key);
  target = T(found - names.begin());
}

}  // namespace

Steps to_steps(py::handle specs) {
  Steps steps;
  for (const py::dict& spec : specs.cast<std::vector<py::dict>>()) {
    Step& step = steps.emplace_back(Step{});
    read(spec, "kind", step.kind, {"resize",        "center crop",   "random crop", "random resized crop",
                                   "flip",          "vertical flip", "pad",         "random resize",
                                   "shortest size", "scale jitter",  "affine",      "tone",
                                   "sharpen",       "one channel",   "blur",        "erase",
                                   "report erased", "report extent", "all",         "shuffled",
                                   "one of",        "fit bucket"});
    read(spec, "tone", step.tone,
         {"brightness", "contrast", "saturation", "hue", "grey", "posterize", "solarize", "autocontrast", "equalize"});
    read(spec, "filter", step.filter, {"nearest", "nearest-exact", "bilinear", "bicubic"});
    read(spec, "edge", step.border.edge, {"constant", "edge", "reflect", "symmetric"});
    read(spec, "shift", step.shift, {"pixels", "rounded share", "cut share"});
    Size size, sides;
    std::array<int, 4> padding{};
    std::optional<Colour> fill = Colour{};
    std::vector<std::pair<std::vector<double>, bool>> amounts;
    read(spec, "size", size), read(spec, "sides", sides), read(spec, "padding", padding), read(spec, "fill", fill);
    read(spec, "antialias", step.antialias), read(spec, "pad_if_needed", step.pad_if_needed);
    read(spec, "scale", step.scale), read(spec, "ratio", step.ratio), read(spec, "chance", step.chance);
    read(spec, "label", step.label), read(spec, "expands", step.expands), read(spec, "centre", step.centre);
    read(spec, "amounts", amounts), read(spec, "shares", step.shares), read(spec, "pads_twice", step.pads_twice);
    read(spec, "most_pixels", step.most_pixels), read(spec, "multiple_of", step.multiple_of);
    read(spec, "buckets", step.buckets), read(spec, "centred", step.centred);
    std::tie(step.height, step.width) = size;
    std::tie(step.short_side, step.long_side) = sides;
    step.border = {padding[0], padding[1], padding[2], padding[3], step.border.edge, fill.value_or(Colour{})};
    step.fills = fill.has_value();
    for (auto& [values, is_range] : amounts) step.amounts.push_back({std::move(values), is_range});
    if (spec.contains("members")) step.members = to_steps(spec["members"]);
  }
  return steps;
}

namespace {

ImageSource to_source(const py::dict& spec) {
  ImageSource source;
  read(spec, "mode", source.decode.mode, {"L", "RGB", "RGBA", "P", "other", "labels"});
  read(spec, "exif", source.decode.exif), read(spec, "max_pixels", source.decode.max_pixels);
  read(spec, "columns", source.columns), read(spec, "channels", source.channels), read(spec, "size", source.size);
  read(spec, "axes", source.axes), read(spec, "shape", source.shape);
  read(spec, "exif_by_source", source.exif_by_source), read(spec, "assumes_colours", source.assumes_colours);
  if (spec.contains("elements")) source.elements = to_dtype(spec["elements"]);
  if (spec.contains("other_formats")) {
    source.other_formats = [decode = share(py::object(spec["other_formats"]))](
                               std::span<const uint8_t> file, const DecodeOptions& options, Picture& picture) {
      decode_in_python(decode.get(), file, options, picture);
    };
  }
  return source;
}

// From its path, its dtype and an entry's shape.
BoxDecoder::Column to_column(const py::tuple& spec) {
  return {spec[0].cast<RowDecoder::Path>(), to_dtype(spec[1]), spec[2].cast<RowDecoder::Shape>()};
}

struct CompiledSteps {
  Steps steps;
  int64_t max_pixels;
};

py::array_t<uint8_t> apply_steps(const CompiledSteps& compiled, const py::array_t<uint8_t, py::array::c_style>& image,
                                 bool channels_last, uint64_t key) {
  const int64_t channels = image.ndim() == 3 ? image.shape(channels_last ? 2 : 0) : 0;
  if (channels < 1 || channels > 4) throw std::invalid_argument("an image has 1 to 4 channels");
  const ImageSource source{{{}}, {{}, false, compiled.max_pixels}, static_cast<int>(channels),        {},
                           {},   channels_last ? "HWC" : "CHW",    {image.shape(), image.shape() + 3}};
  const RowDecoder::Value value(image.data(), image.size());
  Drawn drawn;
  draw(compiled.steps, source.measure({&value, 1}).size, key, compiled.max_pixels, drawn);
  const auto [width, height] = drawn.size;
  py::array_t<uint8_t> result({channels_after(compiled.steps, channels), height, width});
  const Planes target{result.mutable_data(), width, height, static_cast<int>(result.shape(0))};
  {
    const WithoutGil released;
    Buffer memory;
    render({nullptr, false, source.read_array({&value, 1}, memory)}, drawn.edits, target, false);
  }
  return result;
}

py::array_t<int64_t> draw_rectangles(const CompiledSteps& compiled, Size size, uint64_t key) {
  Drawn drawn;
  draw(compiled.steps, size, key, compiled.max_pixels, drawn);
  py::array_t<int64_t> rectangles({drawn.rectangles.size(), size_t{5}});
  write_rectangles(drawn.rectangles, reinterpret_cast<uint8_t*>(rectangles.mutable_data()));
  return rectangles;
}

}  // namespace

void bind_images(py::module_& module) {
  using namespace py::literals;
  module.attr("has_jpeg") = kHasJpeg;
  module.attr("has_png") = kHasPng;

  py::class_<CompiledSteps>(module, "ImageSteps")
      .def(py::init([](py::handle steps, int64_t max_pixels) { return CompiledSteps{to_steps(steps), max_pixels}; }))
      .def("apply", &apply_steps)
      .def("rectangles", &draw_rectangles)
      .def("size_after",
           [](const CompiledSteps& compiled, std::optional<Size> size) { return size_after(compiled.steps, size); });

  py::class_<RowDecoder, std::shared_ptr<RowDecoder>>(module, "RowDecoder");
  module.def(
      "image_decoder",
      [](const py::dict& source, const py::list& views, py::handle dtype, bool dct_scaling, bool channels_last,
         std::optional<py::dict> leader, bool wide_fill) -> std::shared_ptr<RowDecoder> {
        ImageDecoder::Options options{to_source(source),
                                      {},
                                      dct_scaling,
                                      channels_last,
                                      to_dtype(dtype),
                                      named_dtype("int64"),
                                      leader ? std::optional(to_source(*leader)) : std::nullopt,
                                      wide_fill};
        for (py::handle steps : views) options.views.push_back(to_steps(steps));
        return std::make_shared<ImageDecoder>(std::move(options));
      },
      "source"_a, "views"_a, "dtype"_a, "dct_scaling"_a = false, "channels_last"_a = false, "leader"_a = py::none(),
      "wide_fill"_a = false);
  module.def("header_decoder", [](const py::dict& image, py::handle steps) -> std::shared_ptr<RowDecoder> {
    return std::make_shared<HeaderDecoder>(to_source(image), to_steps(steps), named_dtype("int64"));
  });
  module.def("nearest_buckets",
             [](const std::vector<Size>& buckets, const NumberArray& widths, const NumberArray& heights) {
               if (buckets.empty() || widths.size() != heights.size())
                 throw std::invalid_argument("each width needs a height");
               return changed(widths, [&, heights = entries_of(heights)](std::span<uint64_t> own) {
                 for (size_t i = 0; i < own.size(); ++i) own[i] = nearest_bucket(buckets, Size(own[i], heights[i]));
               });
             });
  module.def("box_decoder",
             [](const py::dict& image, py::handle steps, const py::tuple& boxes, int format,
                std::optional<py::tuple> labels, py::handle dtype, bool normalized) -> std::shared_ptr<RowDecoder> {
               return std::make_shared<BoxDecoder>(BoxDecoder::Options{
                   to_source(image), to_steps(steps), to_column(boxes), BoxDecoder::Format(format),
                   labels ? std::optional(to_column(*labels)) : std::nullopt, to_dtype(dtype), normalized});
             });
}

}  // namespace pyloader
