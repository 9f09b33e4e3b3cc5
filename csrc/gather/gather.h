#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gather/copy_list.h"
#include "gather/row_decoder.h"
#include "gather/storage_watch.h"
#include "order/schedule.h"
#include "source/source.h"

namespace pyloader {

// What a field becomes in a batch.
enum class Form {
  kDense,    // One tensor, rows first.
  kRagged,   // Values and offsets; on a device, also the offsets on the host.
  kPadded,   // A ragged field as one tensor, rows first; then its mask, if it has one.
  kDecoded,  // Bytes through a RowDecoder: one tensor if its shape is fixed, else one for each row.
  kObjects,  // One value a row, on the tape.
  kIndex,    // The rows' indices in the dataset.
  kMask,     // False for fillers.
};

struct Field {
  std::string name;
  Form form = Form::kObjects;
  Layout layout;  // Numbered as part of the whole schema. kIndex and kMask have none.
  bool on_host = false;
  CopyList::Conversion conversion = {};
  struct Padding {
    uint64_t multiple_of = 1;
    bool left = false;
    std::optional<bool> mask_on_host = {};  // Absent for no mask.
  } padding = {};
  std::shared_ptr<const RowDecoder> decoder = {};
};

struct Plan {
  std::vector<Field> fields;
  DType offset_dtype, mask_dtype, byte_dtype;
  // If set, a row that cannot be read gives way to a filler, up to this many in a batch.
  std::optional<uint64_t> max_skipped = {};
};

// Tensors come in the order of the fields.
//
// The tape holds what must become Python objects, field by field and row by row. An optional value starts with a byte
// that is 0 for None. A number is its bytes. Text and bytes are a 64-bit length and the content; a list or map is a
// 64-bit length and the items; a struct or tuple is its members. An array takes the parcel's next tensor.
struct Batch {
  std::unique_ptr<Parcel> parcel;
  Buffer tape;
  std::vector<uint64_t> indices;
  std::vector<std::pair<uint64_t, std::string>> skipped = {};  // Their indices, and why.
  std::vector<Buffer> decoded = {};  // Scratch, for rows whose size is known only once they are decoded.
};

// Makes batches. It keeps scratch memory between them, so each thread has its own.
class Gatherer {
 public:
  Gatherer(const Source& source, const Plan& plan, Delivery& delivery, Team& team = alone_,
           const std::atomic<bool>* cancelled = nullptr)
      : source_(source), plan_(plan), delivery_(delivery), team_(team), cancelled_(cancelled) {}

  // The batch's parcel is filled but not yet sent. Random transforms draw by `key` and the sample's index.
  // `batch` only lends its memory.
  Batch gather(const Hand& hand, uint64_t key = 0, Batch batch = {});

 private:
  struct BadRow {
    size_t row;
    std::string message;
  };

  void attempt(const Hand& hand, uint64_t key, Batch& batch);
  bool replace(Hand& hand, size_t row, const std::vector<uint64_t>& bad);
  void locate(const Hand& hand, Holds& holds);
  void list_field(const Field& field, const Hand& hand, uint64_t key, const Holds& holds, Batch& batch);
  void list_decoded(const Field& field, const Hand& hand, uint64_t key, const Holds& holds, Batch& batch);
  void decode_into(const Field& field, const Hand& hand, uint64_t key, const Holds& holds, uint8_t* target);
  template <class Allocate>
  void decode_rows(const Field& field, const Hand& hand, uint64_t key, const Holds& holds, Allocate allocate);
  void list_dense(const Field& field);
  void list_ragged(const Field& field);
  void list_padded(const Field& field);
  void list_strings(const Layout& node, Buffer& tape);
  void list_objects(const Field& field, Buffer& tape);
  void record(const Chunk& chunk, const Layout& node, uint64_t row, Buffer& tape);
  void record_shaped(const Chunk& chunk, const Layout& node, uint64_t row);
  void find_ranges(const Layout& node);
  void find_values(const Layout& node);
  void end_tensor(const Layout& elements, std::span<const int64_t> outer);

  static inline Team alone_;

  const Source& source_;
  const Plan& plan_;
  Delivery& delivery_;
  Team& team_;
  const std::atomic<bool>* cancelled_;
  std::vector<Row> rows_;
  std::vector<Range> ranges_;
  std::vector<int64_t> numbers_;
  std::vector<uint8_t> mask_;
  std::vector<std::pair<uint32_t, size_t>> undecoded_;  // A field, and its tensor.
  size_t decoded_rows_ = 0;
  CopyList copies_;
  Place place_;
  size_t last_tape_size_ = 0;
  StorageWatch storage_;
  bool announcing_ = false;
};

}  // namespace pyloader
