#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "chunk/cast.h"
#include "chunk/chunk.h"

namespace pyloader {

// The positions of some values. An integer is its eight bytes.
class Lookup {
 public:
  Lookup(const std::vector<std::pair<std::string, int64_t>>& positions, std::optional<int64_t> unknown);

  // Null for a value that has none.
  const int64_t* find(std::string_view value) const;
  // Equal lookups share it.
  uint64_t fingerprint() const { return fingerprint_; }

 private:
  // All of a value of up to 16 bytes, so that comparing those takes no loop.
  struct Key {
    explicit Key(std::string_view value);
    bool operator==(const Key&) const = default;

    uint64_t head = 0, tail = 0, size;
  };
  struct Entry {
    Key key;
    int64_t position;
    std::string value;
  };

  size_t slot_of(const Key& key, std::string_view value) const;

  std::vector<Entry> entries_;
  std::vector<uint32_t> slots_;  // Open addressing. Each is 0, or one more than the number of an entry.
  std::optional<int64_t> unknown_;
  uint64_t fingerprint_ = 0;
};

// Makes numbers of the values of a table's column: they are looked up or counted in a unit of time, then cast, and then
// nulls are filled.
struct Cleaning {
  DType dtype;  // Of the result.
  std::optional<Lookup> lookup = {};
  uint64_t unit_nanos = 0;               // For dates, times and durations.
  bool rounds = false;                   // Whether one that falls between two units is rounded down, or is an error.
  Cast cast = nullptr;                   // From the stored dtype, or from int64 after either of those.
  std::optional<std::string> fill = {};  // One element of the result. Without it, a null is an error.

  // Puts the elements of these rows of a node in `target`, which is empty, and sets `valid` to false for those that it
  // filled. After an error, `next` is the row at fault.
  void run(const Layout& node, std::span<const Row> rows, Buffer& target, std::vector<uint8_t>& valid,
           size_t& next) const;
};

}  // namespace pyloader
