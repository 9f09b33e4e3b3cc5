#include "chunk/index.h"

#include <algorithm>

#include "chunk/crc32c.h"
#include "common/error.h"

namespace pyloader {
namespace {

constexpr uint64_t kMagic = 0x524544414f4c5950;  // "PYLOADER"
constexpr uint64_t kBlockBits = 14;
constexpr size_t kHeaderBytes = 3 * 8, kColumnBytes = 7 * 8;

uint64_t block_count(uint64_t bytes, uint64_t block_bits) { return (bytes + (1 << block_bits) - 1) >> block_bits; }

Index read_index(const File& file, const ChunkEntry& entry) {
  const uint64_t start = std::min(entry.index_offset, entry.bytes);
  Buffer tail;
  file.read(start, entry.bytes - start, tail.extend(entry.bytes - start));
  return parse_index(file.name(), {tail.data(), tail.size()}, entry);
}

// Reading rows never touches the Arrow messages before and after the buffers, but other programs rely on them.
void check_outside_buffers(const Bytes& bytes, std::span<const Column> columns, uint64_t covered) {
  uint64_t first = covered, last = 0;
  for (const Column& column : columns) {
    for (const Extent& extent : {column.validity, column.offsets, column.values}) {
      if (extent.size) first = std::min(first, extent.offset), last = std::max(last, extent.offset + extent.size);
    }
  }
  bytes.check(0, first);
  bytes.check(last, covered - last);
}

}  // namespace

Index parse_index(const std::string& name, std::span<const uint8_t> tail, const ChunkEntry& entry) {
  const auto require = [&](bool condition, const char* reason) {
    if (!condition) throw DataError(name + " is damaged: " + reason);
  };
  require(entry.index_offset < entry.bytes, "it has no index where the manifest says");
  const uint8_t* next = tail.data();
  const auto word = [&] { return load_unaligned<uint64_t>(std::exchange(next, next + 8)); };
  const auto extent = [&] {
    const Extent found{word(), word()};
    require(found.offset <= entry.index_offset && found.size <= entry.index_offset - found.offset,
            "its index points outside its data");
    return found;
  };

  require(crc32c(tail.data(), tail.size()) == entry.checksum, "its index does not match the manifest's checksum");
  require(tail.size() >= kHeaderBytes && word() == kMagic, "it has no index where the manifest says");
  const uint64_t block_bits = word(), column_count = word();
  require(block_bits >= 12 && block_bits <= 24, "its index has an impossible block size");
  const uint64_t blocks = block_count(entry.index_offset, block_bits), room = tail.size() - kHeaderBytes;
  require(column_count <= room / kColumnBytes && blocks <= (room - column_count * kColumnBytes) / 4,
          "its index is cut short");

  Index index{static_cast<int>(block_bits), std::vector<Column>(column_count), std::vector<uint32_t>(blocks)};
  for (Column& column : index.columns) column = {word(), extent(), extent(), extent()};
  for (uint32_t& checksum : index.checksums) checksum = load_unaligned<uint32_t>(std::exchange(next, next + 4));
  return index;
}

std::string encode_index(std::span<const uint8_t> body, std::span<const Column> columns) {
  Buffer index;
  for (uint64_t word : {kMagic, kBlockBits, uint64_t{columns.size()}}) index.push(word);
  for (const Column& column : columns) {
    index.push(column.rows);
    for (const Extent& extent : {column.validity, column.offsets, column.values}) index.push(extent);
  }
  for (size_t begin = 0; begin < body.size(); begin += 1 << kBlockBits) {
    index.push(crc32c(body.data() + begin, std::min(size_t{1} << kBlockBits, body.size() - begin)));
  }
  if (index.size() % 8) index.push(uint32_t{0});
  return {reinterpret_cast<const char*>(index.data()), index.size()};
}

Buffer read_chunk_file(const ChunkEntry& entry, bool verify) {
  const File file(entry.path, entry.bytes, Access::kPread, entry.name);
  const Index index = read_index(file, entry);
  Buffer whole;
  file.read(0, entry.bytes, whole.extend(entry.bytes));
  for (uint64_t block = 0; verify && block < index.checksums.size(); ++block) {
    const uint64_t begin = block << index.block_bits;
    const uint64_t size = std::min(uint64_t{1} << index.block_bits, entry.index_offset - begin);
    check_bytes(file.name(), begin, {whole.data() + begin, size}, index.checksums[block]);
  }
  return whole;
}

std::unique_ptr<Chunk> open_chunk(const ChunkEntry& entry, const Layout& layout, ReadOptions options) {
  auto file = std::make_unique<File>(entry.path, entry.bytes, options.access, entry.name);
  Index index = read_index(*file, entry);
  if (!options.verify) index.checksums = {};

  auto bytes =
      std::make_shared<Bytes>(std::move(file), entry.index_offset, index.block_bits, std::move(index.checksums));
  if (options.verify_at_once) bytes->check(0, entry.index_offset);
  check_outside_buffers(*bytes, index.columns, entry.index_offset);
  auto chunk = std::make_unique<Chunk>(std::move(bytes), std::move(index.columns), layout);
  if (chunk->rows() != entry.rows) {
    chunk->damaged("it has " + std::to_string(chunk->rows()) + " rows, and the manifest says " +
                   std::to_string(entry.rows));
  }
  if (options.links) chunk->link(options.links);
  return chunk;
}

}  // namespace pyloader
