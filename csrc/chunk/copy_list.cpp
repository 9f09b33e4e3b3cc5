#include "chunk/copy_list.h"

#include <algorithm>
#include <cstring>

#include "common/row_copy.h"

namespace pyloader {

void CopyList::clear() {
  pieces_.clear();
  tensors_.clear();
  specs_.clear();
  shapes_.clear();
  literals_.truncate(0);
}

void CopyList::end_tensor(DType dtype, std::span<const int64_t> outer, std::span<const int64_t> inner, bool on_host,
                          uint32_t field, const Conversion* conversion) {
  const DType stored = std::exchange(dtype, conversion && conversion->cast ? conversion->dtype : dtype);
  size_t bytes = dtype.size;
  for (auto part : {outer, inner}) {
    for (int64_t extent : part) shapes_.push_back(extent), bytes *= extent;
  }
  specs_.push_back({dtype, {}, bytes, on_host});
  tensors_.push_back({pieces_.size(), shapes_.size(), literals_.size(), field, stored, conversion});
}

void CopyList::add_tensor(DType dtype, const void* values, std::initializer_list<int64_t> shape, bool on_host) {
  uint8_t* const blank = add_blank_tensor(dtype, shape, on_host);
  if (specs_.back().bytes) std::memcpy(blank, values, specs_.back().bytes);
}

uint8_t* CopyList::add_blank_tensor(DType dtype, std::span<const int64_t> shape, bool on_host) {
  end_tensor(dtype, shape, {}, on_host, 0);
  tensors_.back().literal_end += specs_.back().bytes;
  return literals_.extend(specs_.back().bytes);
}

// Writes a piece that is padding or needs a cast. Returns its end.
uint8_t* CopyList::convert(const Piece& piece, const Tensor& tensor, size_t element_bytes, uint8_t* target) {
  if (!piece.bytes) {
    const size_t bytes = piece.size * element_bytes;
    if (bytes) std::memcpy(target, tensor.conversion->padding.data(), element_bytes);
    for (size_t done = element_bytes; done < bytes; done *= 2)
      std::memcpy(target + done, target, std::min(done, bytes - done));
    return target + bytes;
  }
  const bool packed = tensor.stored.kind == 'b';
  const uint8_t* source = packed ? nullptr : piece.bytes->view(piece.offset, piece.size);
  if (!source) {
    stored_.truncate(0);
    uint8_t* copy = stored_.extend(piece.size);
    packed ? piece.bytes->unpack_bits(piece.offset, piece.size, copy, bits_)
           : piece.bytes->copy(piece.offset, piece.size, copy);
    source = copy;
  }
  const size_t count = piece.size / tensor.stored.size;
  tensor.conversion->cast(source, target, count);
  return target + count * element_bytes;
}

// Copies the first kRowsAtOnce of these pieces, if they are that many, mapped, and of one size.
bool CopyList::copy_side_by_side(std::span<const Piece> pieces, uint8_t* target, Place& place) const {
  const uint64_t size = pieces.front().size;
  const auto differs = [&](const Piece& piece) { return !piece.bytes || piece.size != size; };
  if (pieces.size() < kRowsAtOnce || std::ranges::any_of(pieces.first(kRowsAtOnce), differs)) return false;
  const uint8_t* sources[kRowsAtOnce];
  for (size_t i = 0; i < kRowsAtOnce; ++i) {
    place.row = pieces[i].row;
    if (!(sources[i] = pieces[i].bytes->view(pieces[i].offset, size))) {
      place.row = pieces.front().row;
      return false;
    }
  }
  copy_rows(target, sources, size);
  return true;
}

std::unique_ptr<Parcel> CopyList::run(Delivery& delivery, Place& place) {
  for (size_t i = 0, begin = 0; i < specs_.size(); begin = tensors_[i++].shape_end) {
    specs_[i].shape = std::span(shapes_).subspan(begin, tensors_[i].shape_end - begin);
  }
  std::unique_ptr<Parcel> parcel = delivery.open(specs_);

  Tensor before{};
  for (size_t i = 0; i < tensors_.size(); before = tensors_[i++]) {
    const Tensor& tensor = tensors_[i];
    uint8_t* target = parcel->data(i);
    if (tensor.literal_end > before.literal_end) {
      std::memcpy(target, literals_.data() + before.literal_end, tensor.literal_end - before.literal_end);
    }
    place.field = tensor.field;
    const bool packed = tensor.stored.kind == 'b', casts = tensor.conversion && tensor.conversion->cast;
    for (size_t k = before.pieces_end; k < tensor.pieces_end; ++k) {
      const Piece piece = pieces_[k];
      place.row = piece.row;
      if (casts || !piece.bytes) {
        target = convert(piece, tensor, specs_[i].dtype.size, target);
        continue;
      }
      if (packed) {
        piece.bytes->unpack_bits(piece.offset, piece.size, target, bits_);
      } else if (piece.size == 8) {
        piece.bytes->copy(piece.offset, 8, target);  // A constant size compiles to one move.
      } else if (piece.size >= kLongRowBytes && specs_[i].bytes < kBypassCacheBytes &&
                 copy_side_by_side(std::span(pieces_).subspan(k, tensor.pieces_end - k), target, place)) {
        k += kRowsAtOnce - 1;
        target += (kRowsAtOnce - 1) * piece.size;
      } else if (const uint8_t* row =
                     piece.size < kLongRowBytes ? nullptr : piece.bytes->view(piece.offset, piece.size)) {
        const Piece& next = pieces_[std::min(k + 1, pieces_.size() - 1)];
        copy_row(target, row, piece.size, next.bytes ? next.bytes->address(next.offset) : 0,
                 specs_[i].bytes >= kBypassCacheBytes);
      } else {
        piece.bytes->copy(piece.offset, piece.size, target);
      }
      target += piece.size;
    }
  }
  return parcel;
}

}  // namespace pyloader
