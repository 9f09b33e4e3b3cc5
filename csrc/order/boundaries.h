#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace pyloader {

// The offsets of consecutive runs of items, such as the rows of chunks. Runs may be empty.
class Boundaries {
 public:
  Boundaries() = default;
  explicit Boundaries(const std::vector<uint64_t>& counts) {
    for (uint64_t count : counts) add(count);
  }

  void add(uint64_t count) { starts_.push_back(total() + count); }

  size_t runs() const { return starts_.size() - 1; }
  uint64_t total() const { return starts_.back(); }
  uint64_t start(size_t run) const { return starts_[run]; }
  uint64_t count(size_t run) const { return starts_[run + 1] - starts_[run]; }

  // The run that holds an item below total(). Free of branches, which shuffled items would mispredict.
  size_t find(uint64_t item) const {
    size_t run = 0;
    for (size_t left = runs(); left > 1; left -= left / 2) run += starts_[run + left / 2] <= item ? left / 2 : 0;
    return run;
  }

 private:
  std::vector<uint64_t> starts_{0};
};

}  // namespace pyloader
