#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gather/plan.h"
#include "gather/storage_watch.h"
#include "order/schedule.h"
#include "source/source.h"

namespace pyloader {

inline constexpr uint64_t kUprightBit = uint64_t{1} << 63, kNamedBit = uint64_t{1} << 62;

// Tensors come in the order of the plan's outputs.
//
// The tape holds what must become Python objects, field by field and row by row. An optional value starts with a byte
// that is 0 for None. A number is its bytes. Text and bytes are a 64-bit length and the content; a list or map is a
// 64-bit length and the items; a struct or tuple is its members. An array takes the batch's next tensor.
// The length of an image has kUprightBit if its source turns it as its EXIF says, and the plan's layout does not.
// That of bytes from a linked file has kNamedBit, and the file's name follows them as text.
struct Batch {
  std::unique_ptr<BatchBuffers> batch_buffers;
  Buffer tape;
  std::vector<uint64_t> indices;
  std::vector<std::pair<uint64_t, std::string>> skipped = {};  // Their indices, and why.
  std::vector<Buffer> decoded = {};  // Scratch, for fields whose size is known only once they are decoded.
};

// Makes batches. It keeps scratch memory between them, so each thread has its own.
class Gatherer {
 public:
  Gatherer(const Source& source, const Plan& plan, Delivery& delivery, RowSharing& row_sharing = alone_,
           const std::atomic<bool>* cancelled = nullptr)
      : source_(source), plan_(plan), delivery_(delivery), row_sharing_(row_sharing), cancelled_(cancelled) {}

  // The batch's buffers are filled but not yet sent. `batch` only lends its memory.
  Batch gather(const BatchIndices& batch_rows, Batch batch = {});

  // Those of the last batch's rows, if the plan draws.
  std::span<const PatchNotes> notes() const { return notes_; }

 private:
  struct BadRow {
    size_t row;
    std::string message;
    bool is_sound = false;  // Whether it was only a step that could not take it.
  };

  using Keys = std::span<const uint64_t>;
  using Allocate = std::function<uint8_t*(size_t row, size_t output, const RowDecoder::Shape&)>;
  using VisitRow = std::function<void(size_t row, std::span<const RowDecoder::Value> inputs)>;

  void attempt(const BatchIndices& batch_rows, Batch& batch);
  void locate(const BatchIndices& batch_rows, Holds& holds);
  void list_field(const Field& field, const BatchIndices& batch_rows, Holds& holds, Batch& batch);
  void list_decoded(const Field& field, Keys keys, const Holds& holds, Batch& batch);
  void decode_into(const Field& field, Keys keys, const Holds& holds, BatchBuffers& batch_buffers, size_t first_tensor);
  // Calls `decode` with the rows that the field's decoder takes in `rows_`, and with their keys.
  void with_decoded_rows(const Field& field, const std::function<void(Keys)>& decode);
  void wait_for_room_to_decode(const Holds& holds);
  void visit_rows(const Field& field, const Holds& holds, const VisitRow& visit);
  void decode_rows(const Field& field, Keys keys, const Holds& holds, const Allocate& allocate);
  void review(const Field& field, const Holds& holds) const;
  void list_dense(const Field& field);
  void list_ragged(const Field& field, const Layout& node);
  void list_padded(const Field& field, const Layout& node);
  // `shapes` has those of all rows, end to end.
  void pad(const Field& field, DType dtype, std::span<const CopyList::Elements> rows, std::span<const int64_t> shapes);
  void join(const Field& field, DType dtype, std::span<const CopyList::Elements> rows, std::span<const int64_t> shapes);
  void list_offsets(const Field& field);  // Those in `numbers_`.
  void list_cleaned(const Field& field, Holds& holds, Batch& batch);
  void list_strings(const Layout& node, Buffer& tape);
  void record_string(const Chunk& chunk, const Layout& node, Range range, Buffer& tape) const;
  void list_objects(const Field& field, Buffer& tape);
  void record(const Chunk& chunk, const Layout& node, uint64_t row, Buffer& tape);
  // Of a kShaped node: returns the row's elements, and leaves its shape in `numbers_`.
  Range find_shape(const Chunk& chunk, const Layout& node, uint64_t row);
  void find_ranges(const Layout& node);
  // The field's own list in each row, as its slicing leaves it. A null has no items.
  void find_lists(const Field& field, const Layout& node);
  Range sliced(const Layout& node, Range items);  // Of the row and field in `place_`.
  void find_values(const Layout& node);
  void end_tensor(const Layout& elements, std::span<const int64_t> outer);

  static inline RowSharing alone_;

  const Source& source_;
  const Plan& plan_;
  Delivery& delivery_;
  RowSharing& row_sharing_;
  const std::atomic<bool>* cancelled_;
  std::vector<Row> rows_;
  Keys keys_;  // The batch's.
  std::vector<PatchNotes> notes_;
  std::vector<Range> ranges_;
  std::vector<int64_t> numbers_;
  std::vector<uint8_t> mask_, valid_;
  std::vector<std::pair<uint32_t, size_t>> undecoded_;  // A field, and its first tensor.
  size_t decoded_buffers_ = 0;
  CopyList copies_;
  ErrorLocation place_;
  size_t last_tape_size_ = 0;
  StorageWatch storage_;
  bool announcing_ = false;
};

}  // namespace pyloader
