#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "chunk/cast.h"
#include "chunk/chunk.h"
#include "common/delivery.h"
#include "gather/row_sharing.h"

namespace pyloader {

// The tensors of one batch, each as a list of pieces to copy. Listing comes first so that the whole batch can be
// allocated at once, and so that the memory system has time to fetch what the copies will read.
class CopyList {
 public:
  void clear();

  // Where some elements begin.
  struct Elements {
    const Bytes* bytes;
    uint64_t offset;  // In bits for booleans.
    uint64_t stride;  // From one to the next.
  };

  // Those of a kNumber or kArray node, from a row on.
  static Elements elements(const Chunk& chunk, const Layout& node, uint64_t row) {
    const Column& column = chunk.column(node);
    const uint64_t origin = node.packed() ? column.values.offset * 8 + column.value_shift : column.values.offset;
    return {&chunk.bytes(), origin + row * node.row_elements * node.dtype.size, node.dtype.size};
  }

  // These add elements to the tensor being listed.
  void add(const Elements& from, uint64_t first, uint64_t count, uint32_t batch_row) {
    const uint64_t offset = from.offset + first * from.stride, size = count * from.stride;
    if (size < kLongRowBytes) from.bytes->prefetch(offset, size);
    pieces_.push_back({from.bytes, offset, size, batch_row});
  }

  void add(const Chunk& chunk, const Layout& node, Range rows, uint32_t batch_row) {
    add(elements(chunk, node, rows.begin), 0, rows.count * node.row_elements, batch_row);
  }

  // Adds this many elements of the padding that end_tensor() will be given.
  void add_padding(uint64_t count) { pieces_.push_back({nullptr, 0, count, 0}); }

  // How a tensor differs from what is stored.
  struct Conversion {
    Cast cast = nullptr;
    DType dtype;          // With a cast.
    std::string padding;  // One element, as it is in the tensor.
  };

  // Closes the tensor being listed. Its shape is `outer` followed by `inner`. `conversion` must last until run().
  void end_tensor(DType dtype, std::span<const int64_t> outer, std::span<const int64_t> inner, bool on_host,
                  uint32_t field, const Conversion* conversion = nullptr);

  // A tensor of values that are at hand.
  void add_tensor(DType dtype, const void* values, std::span<const int64_t> shape, bool on_host);
  void add_tensor(DType dtype, const void* values, std::initializer_list<int64_t> shape, bool on_host) {
    add_tensor(dtype, values, std::span(shape), on_host);
  }

  // The same for values that last until run(), which spares a copy.
  void add_lasting_tensor(DType dtype, const Buffer& values, std::span<const int64_t> shape, bool on_host);

  size_t tensors() const { return tensors_.size(); }

  // Has storage start on every piece.
  void announce() const;

  // What has been listed. Nothing may be added after this.
  std::span<const TensorSpec> finish();

  // Fills the tensors of a batch that was opened for them. After an error, `place` says where it was.
  void run(BatchBuffers& batch_buffers, RowSharing& row_sharing, ErrorLocation& place);

 private:
  struct Piece {
    const Bytes* bytes;  // Null for padding.
    uint64_t offset;     // In bits for booleans.
    uint64_t size;       // In bytes; in elements for booleans and padding.
    uint32_t row;
  };

  struct Tensor {
    size_t pieces_end, shape_end, literal_end;
    uint32_t field;
    DType stored;
    const Conversion* conversion;
  };

  // Some pieces of one tensor, and where they go.
  struct Part {
    size_t tensor;
    std::span<const Piece> pieces;
    uint8_t* target;
  };

  struct Scratch {
    Buffer bits, stored;
  };

  [[gnu::always_inline]] static inline void prefetch_long(const Piece& piece);
  template <size_t kRows>
  static bool copy_long(std::span<const Piece> pieces, uint8_t* target, bool bypass_cache, ErrorLocation& place);
  template <size_t kSize>
  static void copy_numbers(std::span<const Piece> pieces, uint8_t* target, ErrorLocation& place);
  static uint8_t* convert(const Piece& piece, const Tensor& tensor, size_t element_bytes, uint8_t* target,
                          Scratch& scratch);
  void cut(const Part& whole, std::vector<Part>& parts) const;
  void fill(const Part& part, Scratch& scratch, ErrorLocation& place) const;

  std::vector<Piece> pieces_;
  std::vector<Tensor> tensors_;
  std::vector<TensorSpec> specs_;
  std::vector<int64_t> shapes_;
  Buffer literals_;
  Scratch scratch_;
};

}  // namespace pyloader
