#include "bindings/core/schema.h"

#include <pybind11/stl.h>

#include <map>
#include <string>

namespace pyloader {
namespace {

Layout read_node(py::handle node, std::vector<Hooks>& all_hooks) {
  static const std::map<std::string, Kind> kKinds{
      {"null", Kind::kNull},     {"number", Kind::kNumber}, {"array", Kind::kArray}, {"text", Kind::kText},
      {"bytes", Kind::kBytes},   {"list", Kind::kList},     {"map", Kind::kMap},     {"rows", Kind::kRows},
      {"shaped", Kind::kShaped}, {"struct", Kind::kStruct}, {"tuple", Kind::kTuple}};
  Layout layout;
  layout.kind = kKinds.at(node.attr("kind").cast<std::string>());
  layout.optional = node.attr("optional").cast<bool>();
  layout.upright = node.attr("upright").cast<bool>();
  layout.shape = node.attr("shape").cast<std::vector<int64_t>>();

  Hooks hooks{node.attr("keys"), node.attr("finish"), node.attr("coerce"), node.attr("exact"), py::none()};
  if (const py::object dtype = node.attr("dtype"); !dtype.is_none()) {
    layout.dtype = to_dtype(dtype);
    hooks.carrier = dtype.attr("carrier");
  }
  hooks.takes_ints = node.attr("takes_ints").cast<bool>();
  if (const py::object range = node.attr("int_range"); !range.is_none()) {
    hooks.is_integer = true;
    std::tie(hooks.lowest, hooks.highest) = range.cast<std::pair<int64_t, int64_t>>();
  }
  all_hooks.push_back(std::move(hooks));
  for (py::handle child : py::tuple(node.attr("children"))) layout.children.push_back(read_node(child, all_hooks));
  return layout;
}

}  // namespace

DType to_dtype(py::handle dtype) {
  return {dtype.attr("kind").cast<char>(), dtype.attr("size").cast<uint8_t>(), dtype.attr("code").cast<uint8_t>()};
}

CompiledSchema::CompiledSchema(py::handle root) : layout(read_node(root, hooks)) { layout.number(); }

DType named_dtype(const char* name) {
  return to_dtype(py::object(py::module_::import("pyloader.schema.dtypes").attr("DTYPES")[name]));
}

}  // namespace pyloader
