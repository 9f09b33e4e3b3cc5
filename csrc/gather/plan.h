#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gather/copy_list.h"
#include "gather/row_decoder.h"
#include "gather/slicing.h"
#include "gather/table_steps.h"
#include "order/boundaries.h"

namespace pyloader {

// What a field becomes in a batch. With a decoder, kRagged and kPadded apply to its first output.
enum class Form {
  kDense,    // Rows first.
  kRagged,   // Rows end to end.
  kPadded,   // Rows of differing sizes as one tensor, rows first.
  kDecoded,  // What a RowDecoder makes of it.
  kObjects,  // Python's values.
  kIndex,    // The rows' indices in the dataset.
  kSource,   // The number of the source of a mix that each is from.
  kOffsets,  // Only those of kRagged.
  kKeys,     // The keys of their draws.
  kMask,     // False for fillers.
};

struct Field {
  std::string name;
  Form form = Form::kObjects;
  Layout layout;  // Numbered as part of the whole schema. kIndex, kSource, kKeys and kMask have none.
  bool on_host = false;
  CopyList::Conversion conversion = {};
  struct Padding {
    struct Dimension {
      int64_t number;  // Of a row. A negative one counts from the last.
      int64_t length;  // Or -1 for the batch's longest.
    };
    std::vector<Dimension> dimensions = {};
    int64_t multiple_of = 1;
    bool left = false;
    std::optional<bool> sizes_on_host = {};  // Absent unless the rows' own sizes are an output.
  } padding = {};
  std::optional<bool> mask_on_host = {};  // Absent for no mask. It is false for padding, or for a dense field's nulls.
  std::shared_ptr<const RowDecoder> decoder = {};
  std::shared_ptr<const Cleaning> cleaning = {};  // The form is then that of its result.
  std::optional<Slicing> slicing = {};            // Of its list, before anything else.
  // Set if the decoder takes each entry of a list, or of an array's first dimension, as a row of its outputs.
  struct Entries {
    Layout of;
    bool share_draws;
  };
  std::optional<Entries> entries = {};
  Boundaries sources = {};  // For kSource: their indices.
};

// One of the values that a batch is made of.
struct Output {
  enum Kind {
    kTensor,
    kTensorPerRow,  // Their number is on the tape.
    kHostTwin,      // The output before it, on the host. It is a tensor of its own only in a batch for a device.
    kObjects,       // One value a row, on the tape.
  } kind;
  bool on_host;
  size_t field;
};

struct Plan {
  // Adds the field's outputs too.
  void add(Field field);
  // The nodes of the schema that it reads.
  std::vector<Layout> inputs() const;

  DType offset_dtype, mask_dtype;
  // If set, a row that cannot be read gives way to a filler, up to this many in a batch.
  std::optional<uint64_t> max_skipped = {};
  // With `max_skipped`: why Python could not decode a linked file, or "". At hand-over it is too late for a filler.
  std::function<std::string(const Layout& node, std::span<const uint8_t> file)> fault_of = {};
  std::vector<Field> fields = {};
  std::vector<Output> outputs = {};
  bool draws = false;     // Whether its rows need the keys of their random draws.
  bool measures = false;  // Whether any decoder needs measuring.
};

}  // namespace pyloader
