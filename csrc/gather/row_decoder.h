#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "chunk/seekable.h"
#include "common/buffer.h"
#include "common/delivery.h"

namespace pyloader {

// For each set of fields that get patches or clips at one place: the extents that a row's first was cut from.
struct PatchNotes {
  // Gives the first extents that were noted for these steps, which are `own` if there were none.
  const std::vector<int64_t>& first(uint64_t label, const std::string& sharers, std::span<const int64_t> own) {
    return extents.try_emplace({label, sharers}, own.begin(), own.end()).first->second;
  }

  std::map<std::pair<uint64_t, std::string>, std::vector<int64_t>> extents;
};

// Turns some columns of a row into tensors. Any number of threads may call it at once.
class RowDecoder {
 public:
  using Path = std::vector<size_t>;  // Child numbers, from the decoder's field down to a column.
  using Shape = std::vector<int64_t>;
  using Allocate = std::function<uint8_t*(size_t output, const Shape&)>;

  // Text or bytes; or the elements of a number, an array or a list of them.
  struct Value : std::span<const uint8_t> {
    using span::span;
    Value(span bytes) : span(bytes) {}

    bool upright = false;             // For an image: whether its source turns it as its EXIF says.
    uint64_t entries = 0;             // Of a list, or of an array whose length varies.
    const Seekable* parts = nullptr;  // A decoder that seeks gets only this, and no bytes.
    PatchNotes* notes = nullptr;
  };

  struct Output {
    DType dtype;
    std::optional<Shape> shape;  // Set if it is the same for every row.
  };

  RowDecoder(std::vector<Path> inputs, std::vector<Output> outputs, uint64_t inner_length = 0)
      : inputs(std::move(inputs)), outputs(std::move(outputs)), inner_length(inner_length) {}
  virtual ~RowDecoder() = default;

  // Gets a value for each input, and allocates and fills each output. All that is random follows from `key`. Throws
  // DataError for values that it cannot decode.
  virtual void decode(std::span<const Value> values, uint64_t key, const Allocate& allocate) const = 0;

  // What errors call its input.
  virtual std::string subject() const { return "image"; }

  // Whether it reads only some parts of its inputs.
  virtual bool seeks() const { return false; }

  // True if an output's size varies and can be far above the inputs'. A batch then waits for room for what `measure`
  // says before any of its rows is decoded.
  virtual bool needs_measuring() const { return false; }
  // The bytes that `decode` will allocate for this row, found from its headers alone. It throws as `decode` does.
  virtual size_t measure(std::span<const Value> /*values*/, uint64_t /*key*/) const { return 0; }

  // Whether the rows so far suggest that the field is not what it is decoded as. If so, `review` gets the first input
  // of some rows from all over the source, and throws StepError if they confirm that.
  virtual bool wants_review() const { return false; }
  virtual void review(std::span<const Buffer> /*values*/) const {}

  const std::vector<Path> inputs;  // A null in one makes the row bad. Booleans come as bytes.
  const std::vector<Output> outputs;
  const uint64_t inner_length;  // What each list in an input's list must have.
};

}  // namespace pyloader
