#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "av/audio_decoder.h"
#include "av/clip_decoder.h"
#include "av/episode_links.h"
#include "bindings/core/bind.h"
#include "bindings/core/images.h"
#include "bindings/core/schema.h"
#include "bindings/core/unpack.h"
#include "common/shape.h"

namespace pyloader {
namespace {

const AvLibrary* to_library(const py::capsule& capsule) {
  const void* const library = PyCapsule_GetPointer(capsule.ptr(), AvLibrary::kCapsuleName);
  return library ? static_cast<const AvLibrary*>(library) : throw py::error_already_set();
}

// The first output of a decoder that seeks, as bytes and a shape. `file` is a file's content, or else its path.
py::tuple decode_file(const RowDecoder& decoder, std::string_view file, bool is_path, uint64_t key, PatchNotes* notes) {
  Buffer made;
  RowDecoder::Shape made_shape;
  {
    const WithoutGil released;
    const Seekable parts = is_path ? Seekable(std::string(file))
                                   : Seekable(std::span(reinterpret_cast<const uint8_t*>(file.data()), file.size()));
    RowDecoder::Value value;
    value.parts = &parts;
    value.notes = notes;
    decoder.decode({&value, 1}, key, [&](size_t, const RowDecoder::Shape& shape) {
      return made.extend(product(made_shape = shape) * decoder.outputs[0].dtype.size);
    });
  }
  return py::make_tuple(to_numpy(std::move(made)), made_shape);
}

std::shared_ptr<Links> frame_links(const py::capsule& library, std::vector<std::string> files,
                                   const std::vector<std::tuple<int64_t, size_t, double, double>>& episodes, Size size,
                                   double tolerance) {
  Camera camera{std::move(files), {}, size.first, size.second, tolerance};
  for (const auto& [number, file, start, end] : episodes) camera.episodes[number] = {file, start, end};
  return std::make_shared<Links>(links_to_frames(*to_library(library), std::move(camera)));
}

}  // namespace

void bind_av(py::module_& module) {
  using Decoder = std::shared_ptr<RowDecoder>;
  using Path = RowDecoder::Path;
  py::class_<Clip>(module, "Clip").def(py::init<int64_t, int64_t, double, uint64_t, std::string>());
  module.def("clip_decoder", [](const py::capsule& library, Path column, Clip clip, const py::list& views) -> Decoder {
    ClipDecoder::Options options{to_library(library), column, clip, {}, named_dtype("uint8"), named_dtype("int64")};
    for (py::handle steps : views) options.views.push_back(to_steps(steps));
    return std::make_shared<ClipDecoder>(std::move(options));
  });
  module.def("audio_decoder",
             [](const py::capsule& library, Path column, int rate, bool mono, std::optional<Slicing> slicing,
                py::handle dtype) -> Decoder {
               return std::make_shared<AudioDecoder>(
                   AudioDecoder::Options{to_library(library), column, {rate, mono}, slicing, to_dtype(dtype)});
             });
  module.def("duration_decoder", [](const py::capsule& library, Path column) -> Decoder {
    return std::make_shared<DurationDecoder>(to_library(library), column, named_dtype("int64"));
  });
  module.def("decode_file", &decode_file);
  module.def("links_to_frames", &frame_links);
  module.def("links_to_texts", [](std::unordered_map<std::string, std::string> texts) {
    return std::make_shared<Links>(links_to_texts(std::move(texts)));
  });
}

}  // namespace pyloader
