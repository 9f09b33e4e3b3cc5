// Tables of rows, between numpy and the engine.
#pragma once

#include <pybind11/numpy.h>

#include <optional>
#include <span>

#include "bindings/gil.h"
#include "order/numbers.h"

namespace pyloader {

using NumberArray = py::array_t<uint64_t, py::array::c_style>;

inline std::span<const uint64_t> entries_of(const NumberArray& array) {
  return {array.data(), static_cast<size_t>(array.size())};
}

inline Numbers to_numbers(const std::optional<NumberArray>& array) {
  return array ? Numbers(entries_of(*array), share(*array)) : Numbers();
}

// A copy, after `change` has worked on it without the GIL.
template <class Change>
NumberArray changed(const NumberArray& array, Change change) {
  NumberArray copy(array.size(), array.data());
  const std::span values(copy.mutable_data(), static_cast<size_t>(copy.size()));
  {
    WithoutGil released;
    change(values);
  }
  return copy;
}

}  // namespace pyloader
