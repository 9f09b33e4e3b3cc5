#include <pybind11/stl.h>

#include <string_view>

#include "bindings/core/bind.h"
#include "bindings/core/schema.h"
#include "image/image_decoder.h"

namespace pyloader {
namespace {

// `decode(file)` gives the width, the height, the bytes of a pixel, and the pixels; or why it cannot, as text.
void decode_in_python(PyObject* decode, std::span<const uint8_t> file, Picture& picture) {
  WithGil held;
  const py::object result =
      call_back(decode, py::make_tuple(py::bytes(reinterpret_cast<const char*>(file.data()), file.size())));
  if (py::isinstance<py::str>(result)) throw DataError(result.cast<std::string>());
  const auto [width, height, pixel_bytes, pixels] = result.cast<std::tuple<int, int, int, py::bytes>>();
  const std::string_view bytes = pixels;
  picture.resize(width, height, pixel_bytes);
  if (bytes.size() != picture.row_bytes() * height) throw std::logic_error("Pillow gave pixels of an unexpected size");
  std::memcpy(picture.row(0), bytes.data(), bytes.size());
}

}  // namespace

void bind_images(py::module_& module) {
  using namespace py::literals;
  module.attr("has_jpeg") = kHasJpeg;
  module.attr("has_png") = kHasPng;

  // Enumerations travel as their numbers; pyloader/transforms/images.py lists their names in the same order.
  py::class_<Step>(module, "Step")
      .def(py::init([](int kind, Size size, Size sides, int filter, bool antialias, bool pad_if_needed,
                       std::array<double, 2> scale, std::array<double, 2> ratio, double chance,
                       std::array<int, 4> padding, int edge, std::array<uint8_t, 4> fill) {
             return Step{Step::Kind(kind),
                         size.second,
                         size.first,
                         sides.first,
                         sides.second,
                         Filter(filter),
                         antialias,
                         pad_if_needed,
                         scale,
                         ratio,
                         chance,
                         {padding[0], padding[1], padding[2], padding[3], Edge(edge), fill}};
           }),
           "kind"_a, "size"_a, "sides"_a, "filter"_a, "antialias"_a, "pad_if_needed"_a, "scale"_a, "ratio"_a,
           "chance"_a, "padding"_a, "edge"_a, "fill"_a);

  py::class_<RowDecoder, std::shared_ptr<RowDecoder>>(module, "RowDecoder");
  module.def(
      "image_decoder",
      [](int mode, int channels, bool exif, int64_t max_pixels, bool dct_scaling, bool channels_last,
         std::optional<Size> stored_size, std::vector<Step> steps,
         py::object other_formats) -> std::shared_ptr<RowDecoder> {
        auto fallback = [decode = share(std::move(other_formats))](std::span<const uint8_t> file, Picture& picture) {
          decode_in_python(decode.get(), file, picture);
        };
        return std::make_shared<ImageDecoder>(ImageDecoder::Options{{Mode(mode), exif, max_pixels},
                                                                    channels,
                                                                    dct_scaling,
                                                                    channels_last,
                                                                    stored_size,
                                                                    std::move(steps),
                                                                    std::move(fallback)},
                                              named_dtype("uint8"));
      },
      "mode"_a, "channels"_a, "exif"_a, "max_pixels"_a, "dct_scaling"_a, "channels_last"_a, "stored_size"_a, "steps"_a,
      "other_formats"_a);
}

}  // namespace pyloader
