#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <string>

namespace pyloader {

inline uint64_t product(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), uint64_t{1}, std::multiplies());
}

inline std::string shape_text(std::span<const int64_t> shape) {
  std::string text;
  for (int64_t extent : shape) text += (text.empty() ? "" : ", ") + std::to_string(extent);
  return "(" + text + ")";
}

}  // namespace pyloader
