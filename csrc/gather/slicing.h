// RandomPatch and Truncate. Their draws are part of what a resumed job relies on.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "chunk/chunk.h"
#include "gather/row_decoder.h"

namespace pyloader {

// Which part of a row is kept.
struct Slicing {
  enum class Keep { kRandom, kFirst, kLast };

  Keep keep;
  std::vector<int64_t> sizes;  // Of the last dimensions, for kRandom. Otherwise the most of the first.
  uint64_t label = 0;
  std::string sharers = {};  // The fields that must get the same place, if there are several.

  // Each throws StepError if the row is too small, or unlike that of another of the sharers.
  Range of_list(Range items, uint64_t key, PatchNotes* notes) const;
  std::vector<Range> of_array(std::span<const int64_t> shape, uint64_t key, PatchNotes* notes) const;
};

// Reads the part of an array that a Slicing keeps, and nothing else of it.
class SliceDecoder final : public RowDecoder {
 public:
  struct Options {
    std::vector<Path> columns;  // For an array of any shape, the shape's and the elements'.
    bool is_npy;                // Whether each row is a .npy file.
    DType stored;
    Shape shape;  // With -1 for an extent that varies.
    Slicing slicing;
    Output output;
    bool casts;  // Whether a file may then have another dtype than `stored`.
  };

  explicit SliceDecoder(Options options);

  void decode(std::span<const Value> values, uint64_t key, const Allocate& allocate) const override;
  std::string subject() const override { return "array"; }
  bool seeks() const override { return true; }

 private:
  struct Array;

  Array describe(std::span<const Value> values, Buffer& scratch) const;

  Options options_;
};

}  // namespace pyloader
