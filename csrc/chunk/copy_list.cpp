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

void CopyList::announce() const {
  size_t next = 0;
  for (const Tensor& tensor : tensors_) {
    const uint64_t per_byte = tensor.stored.kind == 'b' ? 8 : 1;
    for (; next < tensor.pieces_end; ++next) {
      const Piece& piece = pieces_[next];
      if (piece.bytes) piece.bytes->announce(piece.offset / per_byte, (piece.size + per_byte - 1) / per_byte);
    }
  }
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

void CopyList::prefetch_long(const Piece& piece) {
  if (!piece.bytes || piece.size < kLongRowBytes) return;
  const uintptr_t start = piece.bytes->address(piece.offset);
  for (uint64_t done = 0; done < std::min(piece.size, kAheadBytes); done += kLineBytes) prefetch_line(start + done);
}

// Copies the first kRows of these pieces, if they are that many, mapped, and of one size.
template <size_t kRows>
bool CopyList::copy_long(std::span<const Piece> pieces, uint8_t* target, bool bypass_cache, Place& place) {
  const uint64_t size = pieces.front().size;
  const auto differs = [&](const Piece& piece) { return !piece.bytes || piece.size != size; };
  if (pieces.size() < kRows || std::ranges::any_of(pieces.first(kRows), differs)) return false;
  LongRow rows[kRows];
  for (size_t i = 0; i < kRows; ++i) {
    place.row = pieces[i].row;
    const Piece& next = pieces[std::min(i + kRows, pieces.size() - 1)];
    rows[i] = {pieces[i].bytes->view(pieces[i].offset, size), next.bytes ? next.bytes->address(next.offset) : 0};
    if (!rows[i].source) {
      place.row = pieces.front().row;
      return false;
    }
  }
  copy_rows<kRows>(target, rows, size, bypass_cache);
  return true;
}

// A loop so short that the processor has many rows in flight, and of a constant size, which compiles to one move.
template <size_t kSize>
void CopyList::copy_numbers(std::span<const Piece> pieces, uint8_t* target, Place& place) {
  for (const Piece& piece : pieces) {
    place.row = piece.row;
    piece.bytes->copy(piece.offset, kSize, std::exchange(target, target + kSize));
  }
}

void CopyList::fill(const Tensor& tensor, const TensorSpec& spec, std::span<const Piece> pieces, uint8_t* target,
                    Place& place) {
  const bool packed = tensor.stored.kind == 'b', casts = tensor.conversion && tensor.conversion->cast;
  const auto all_have = [&](uint64_t size) {
    return std::ranges::all_of(pieces, [&](const Piece& piece) { return piece.size == size && piece.bytes; });
  };
  if (!packed && !casts && all_have(8)) return copy_numbers<8>(pieces, target, place);
  if (!packed && !casts && all_have(4)) return copy_numbers<4>(pieces, target, place);

  const bool bypass_cache = spec.bytes >= kBypassCacheBytes;
  for (size_t k = 0; k < pieces.size(); ++k) {
    const Piece& piece = pieces[k];
    place.row = piece.row;
    if (casts || !piece.bytes) {
      if (k + 1 < pieces.size() && !packed) prefetch_long(pieces[k + 1]);
      target = convert(piece, tensor, spec.dtype.size, target);
      continue;
    }
    if (packed) {
      piece.bytes->unpack_bits(piece.offset, piece.size, target, bits_);
    } else if (piece.size < kLongRowBytes) {
      piece.bytes->copy(piece.offset, piece.size, target);
    } else if (copy_long<kRowsAtOnce>(pieces.subspan(k), target, bypass_cache, place)) {
      k += kRowsAtOnce - 1;
      target += (kRowsAtOnce - 1) * piece.size;
    } else if (!copy_long<1>(pieces.subspan(k), target, bypass_cache, place)) {
      piece.bytes->copy(piece.offset, piece.size, target);
    }
    target += piece.size;
  }
}

std::unique_ptr<Parcel> CopyList::run(Delivery& delivery, std::unique_ptr<Parcel> spent, Place& place) {
  for (size_t i = 0, begin = 0; i < specs_.size(); begin = tensors_[i++].shape_end) {
    specs_[i].shape = std::span(shapes_).subspan(begin, tensors_[i].shape_end - begin);
  }
  std::unique_ptr<Parcel> parcel = delivery.open(specs_, std::move(spent));

  Tensor before{};
  for (size_t i = 0; i < tensors_.size(); before = tensors_[i++]) {
    const Tensor& tensor = tensors_[i];
    uint8_t* target = parcel->data(i);
    if (tensor.literal_end > before.literal_end) {
      std::memcpy(target, literals_.data() + before.literal_end, tensor.literal_end - before.literal_end);
    }
    place.field = tensor.field;
    fill(tensor, specs_[i], std::span(pieces_).first(tensor.pieces_end).subspan(before.pieces_end), target, place);
  }
  return parcel;
}

}  // namespace pyloader
