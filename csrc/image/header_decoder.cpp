#include "image/header_decoder.h"

#include <algorithm>

namespace pyloader {

Size HeaderDecoder::measure_file(const Value& file) const {
  constexpr uint64_t kUsualHeader = 16 << 10;
  const uint64_t whole = file.parts->size();
  Buffer scratch;
  Value bytes = file.parts->read(0, std::min(whole, kUsualHeader), scratch);
  bytes.upright = file.upright;
  if (const std::optional<Size> size = bytes.size() < whole ? image_.measure_start(bytes) : std::nullopt) return *size;
  bytes = file.parts->read(0, whole, scratch), bytes.upright = file.upright;
  return image_.measure({&bytes, 1}).size;
}

void HeaderDecoder::decode(std::span<const Value> values, uint64_t key, const Allocate& allocate) const {
  const Size size = seeks() ? measure_file(values[0]) : image_.measure(values).size;
  Drawn drawn;
  draw(steps_, size, key, image_.decode.max_pixels, drawn);
  const int64_t numbers[] = {drawn.bucket_crop.top, drawn.bucket_crop.left, size.second, size.first};
  std::memcpy(allocate(0, {4}), numbers, sizeof numbers);
}

}  // namespace pyloader
