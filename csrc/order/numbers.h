#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>

namespace pyloader {

// A table with an entry for each row. It is too large to copy, so this view keeps its owner alive.
class Numbers : public std::span<const uint64_t> {
 public:
  Numbers() = default;
  Numbers(std::span<const uint64_t> values, std::shared_ptr<const void> owner)
      : std::span<const uint64_t>(values), owner_(std::move(owner)) {}

 private:
  std::shared_ptr<const void> owner_;
};

}  // namespace pyloader
