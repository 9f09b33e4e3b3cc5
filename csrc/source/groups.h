// Rules that say which rows of a source belong to each row of another.
#pragma once

#include <cstdint>
#include <vector>

#include "chunk/chunk.h"
#include "order/numbers.h"

namespace pyloader {

class Groups {
 public:
  virtual ~Groups() = default;
  // Appends one group's rows, in their order, as runs of indices.
  virtual void list(uint64_t index, std::vector<Range>& runs) const = 0;
  // Sets a byte for each of them: whether it only stands in for a row that is not there.
  virtual void mark_padding(uint64_t /*index*/, uint8_t* /*flags*/) const {}
};

// The rows at some offsets from each row. The nearest row of its series stands in for one that lies outside.
class Windows final : public Groups {
 public:
  // `starts` has the first row of each series, and then the number of rows.
  Windows(Numbers starts, std::span<const int64_t> offsets);

  void list(uint64_t index, std::vector<Range>& runs) const override;
  void mark_padding(uint64_t index, uint8_t* flags) const override;

 private:
  struct Run {
    int64_t offset, count;
  };

  // Calls `visit(rows, is_padding)`.
  template <class Visit>
  void for_each_run(uint64_t index, Visit visit) const;

  Numbers starts_;
  std::vector<Run> runs_;
};

// `rows` lists them group by group. `starts` has the place of each group's first, and then their number.
class ListedGroups final : public Groups {
 public:
  ListedGroups(Numbers rows, Numbers starts) : rows_(std::move(rows)), starts_(std::move(starts)) {}

  void list(uint64_t index, std::vector<Range>& runs) const override {
    for (uint64_t place = starts_[index]; place < starts_[index + 1]; ++place) runs.push_back({rows_[place], 1});
  }

 private:
  Numbers rows_, starts_;
};

}  // namespace pyloader
