#include "gather/copy_list.h"

#include <algorithm>
#include <cstring>

#include "common/row_copy.h"

namespace pyloader {
namespace {

// A smaller batch is copied in about the time that it takes to wake other threads.
constexpr size_t kSharedBytes = size_t{4} << 20;
constexpr size_t kPartBytes = size_t{512} << 10;

}  // namespace

void CopyList::clear() {
  pieces_.clear();
  tensors_.clear();
  specs_.clear();
  shapes_.clear();
  literals_.truncate(0);
}

void CopyList::end_tensor(DType dtype, std::span<const int64_t> outer, std::span<const int64_t> inner, bool on_host,
                          uint32_t field, const Conversion* conversion) {
  DType stored = std::exchange(dtype, conversion && conversion->cast ? conversion->dtype : dtype);
  const auto own = std::span(pieces_).subspan(tensors_.empty() ? 0 : tensors_.back().pieces_end);
  // Booleans that are not in a chunk have a byte each.
  if (stored.kind == 'b' && std::ranges::count(own, &Bytes::memory(), &Piece::bytes)) stored.kind = 'u';
  size_t bytes = dtype.size;
  for (auto part : {outer, inner}) {
    for (int64_t extent : part) shapes_.push_back(extent), bytes *= extent;
  }
  specs_.push_back({dtype, {}, bytes, on_host});
  tensors_.push_back({pieces_.size(), shapes_.size(), literals_.size(), field, stored, conversion});
}

void CopyList::add_tensor(DType dtype, const void* values, std::span<const int64_t> shape, bool on_host) {
  end_tensor(dtype, shape, {}, on_host, 0);
  literals_.append(values, specs_.back().bytes);
  tensors_.back().literal_end = literals_.size();
}

void CopyList::add_lasting_tensor(DType dtype, const Buffer& values, std::span<const int64_t> shape, bool on_host) {
  pieces_.push_back({&Bytes::memory(), reinterpret_cast<uintptr_t>(values.data()), values.size(), 0});
  end_tensor(dtype, shape, {}, on_host, 0);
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
uint8_t* CopyList::convert(const Piece& piece, const Tensor& tensor, size_t element_bytes, uint8_t* target,
                           Scratch& scratch) {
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
    scratch.stored.truncate(0);
    uint8_t* copy = scratch.stored.extend(piece.size);
    packed ? piece.bytes->unpack_bits(piece.offset, piece.size, copy, scratch.bits)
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
bool CopyList::copy_long(std::span<const Piece> pieces, uint8_t* target, bool bypass_cache, ErrorLocation& place) {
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
void CopyList::copy_numbers(std::span<const Piece> pieces, uint8_t* target, ErrorLocation& place) {
  for (const Piece& piece : pieces) {
    place.row = piece.row;
    piece.bytes->copy(piece.offset, kSize, std::exchange(target, target + kSize));
  }
}

void CopyList::fill(const Part& part, Scratch& scratch, ErrorLocation& place) const {
  const Tensor& tensor = tensors_[part.tensor];
  const TensorSpec& spec = specs_[part.tensor];
  const std::span<const Piece> pieces = part.pieces;
  uint8_t* target = part.target;
  place.field = tensor.field;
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
      target = convert(piece, tensor, spec.dtype.size, target, scratch);
      continue;
    }
    if (packed) {
      piece.bytes->unpack_bits(piece.offset, piece.size, target, scratch.bits);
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

// Where rows are not huge, a part has as many as are copied side by side.
void CopyList::cut(const Part& whole, std::vector<Part>& parts) const {
  const size_t stored_size = tensors_[whole.tensor].stored.size, size = specs_[whole.tensor].dtype.size;
  uint8_t* target = whole.target;
  for (size_t first = 0, count = 0, bytes = 0; const Piece& piece : whole.pieces) {
    bytes += (piece.bytes ? piece.size / stored_size : piece.size) * size;
    const size_t enough = ++count % kRowsAtOnce ? kRowsAtOnce * kPartBytes : kPartBytes;
    if (bytes < enough && &piece != &whole.pieces.back()) continue;
    parts.push_back({whole.tensor, whole.pieces.subspan(first, count), target});
    first += std::exchange(count, 0), target += std::exchange(bytes, 0);
  }
}

std::span<const TensorSpec> CopyList::finish() {
  for (size_t i = 0, begin = 0; i < specs_.size(); begin = tensors_[i++].shape_end) {
    specs_[i].shape = std::span(shapes_).subspan(begin, tensors_[i].shape_end - begin);
  }
  return specs_;
}

void CopyList::run(BatchBuffers& batch_buffers, RowSharing& row_sharing, ErrorLocation& place) {
  size_t bytes = 0;
  for (const TensorSpec& spec : specs_) bytes += spec.bytes;
  // Threads that wait for each other's last parts lose 3% against threads with a batch each.
  const bool shared = bytes >= kSharedBytes && row_sharing.has_idle_threads();
  std::vector<Part> parts;
  Tensor before{};
  for (size_t i = 0; i < tensors_.size(); before = tensors_[i++]) {
    const Tensor& tensor = tensors_[i];
    const Part whole{i, std::span(pieces_).first(tensor.pieces_end).subspan(before.pieces_end), batch_buffers.data(i)};
    if (tensor.literal_end > before.literal_end) {
      std::memcpy(whole.target, literals_.data() + before.literal_end, tensor.literal_end - before.literal_end);
    }
    shared ? cut(whole, parts) : fill(whole, scratch_, place);
  }
  if (parts.empty()) return;
  row_sharing.share(parts.size(), place, [&](size_t part, ErrorLocation& own) {
    Scratch scratch;
    fill(parts[part], scratch, own);
  });
}

}  // namespace pyloader
