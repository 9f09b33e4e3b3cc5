#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "order/schedule.h"

namespace pyloader {

// Puts fillers in the places of one batch's bad rows.
class Fillers {
 public:
  // `size` is the dataset's. `most` rows may be bad.
  Fillers(BatchIndices dealt, uint64_t size, uint64_t most);

  // The filler is the batch's next row that is not known to be bad, or else the dataset's. It stands in wherever the
  // bad sample is. Throws DataError once too many are bad.
  void replace(size_t row, const std::string& reason);

  BatchIndices batch_rows;
  std::vector<uint8_t> mask;                              // False for fillers.
  std::vector<std::pair<uint64_t, std::string>> skipped;  // The batch's own bad samples, and why.

 private:
  uint64_t size_, most_;
  std::vector<uint64_t> bad_;
};

}  // namespace pyloader
