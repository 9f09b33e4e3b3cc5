#include "chunk/projected_read.h"

#include <optional>

#include "common/error.h"

namespace pyloader {
namespace {

constexpr uint64_t kArrowMagicBytes = 8;

// A chunk file that is read in whole blocks, each checked against the index.
class CheckedFile {
 public:
  CheckedFile(const ChunkEntry& entry, const ChunkInput& input)
      : entry_(entry),
        input_(input),
        index_(parse_index(entry.name, fetch(entry.index_offset, entry.bytes - entry.index_offset).bytes, entry)) {}

  const Index& index() const { return index_; }

  void require(bool condition, const char* reason) const {
    if (!condition) throw DataError(entry_.name + " is damaged: " + reason);
  }

  OwnedBytes read(uint64_t offset, uint64_t size) {
    const uint64_t covered = entry_.index_offset, block = uint64_t{1} << index_.block_bits;
    require(offset <= covered && size <= covered - offset, "a buffer lies outside its data");
    if (offset < start_ || offset + size > start_ + blocks_.bytes.size()) {
      const uint64_t end = std::min(covered, (offset + size + block - 1) / block * block);
      start_ = offset / block * block;
      blocks_ = fetch(start_, end - start_);
      for (uint64_t at = start_; at < end; at += block) {
        check_bytes(entry_.name, at, blocks_.bytes.subspan(at - start_, std::min(block, end - at)),
                    index_.checksums[at / block]);
      }
    }
    return {blocks_.bytes.subspan(offset - start_, size), blocks_.owner};
  }

  template <class T>
  T load(uint64_t offset) {
    return load_unaligned<T>(read(offset, sizeof(T)).bytes.data());
  }

  // A compressed buffer begins with its decoded size, which is negative if it was left as it is.
  OwnedBytes buffer(Extent extent) {
    OwnedBytes stored = read(extent.offset, extent.size);
    if (!input_.decompress) return stored;
    require(extent.size >= 8, "a buffer is cut short");
    const auto size = load_unaligned<int64_t>(stored.bytes.data());
    stored.bytes = stored.bytes.subspan(8);
    return size < 0 ? stored : input_.decompress(stored, size);
  }

 private:
  OwnedBytes fetch(uint64_t offset, uint64_t size) const {
    OwnedBytes found = input_.read(offset, size);
    require(found.bytes.size() == size, "it is shorter than the manifest says");
    return found;
  }

  const ChunkEntry& entry_;
  const ChunkInput& input_;
  const Index index_;
  uint64_t start_ = 0;  // Of the blocks that were read last.
  OwnedBytes blocks_;
};

// The index of a compressed chunk lists no columns, so this finds them in Arrow's record batch message, a FlatBuffer.
// pyarrow cannot be asked instead: it would not leave out the items of a list whose lengths alone are wanted.
class BatchMessage {
 public:
  explicit BatchMessage(CheckedFile& file) : file_(file) {
    // Each message follows a marker and its size. The schema's comes first.
    const uint64_t schema = kArrowMagicBytes + 8, message = schema + file.load<uint32_t>(schema - 4) + 8;
    body_ = message + file.load<uint32_t>(message - 4);
    const uint64_t batch = member(follow(message), 2);
    nodes_ = pairs(member(batch, 1));
    buffers_ = pairs(member(batch, 2));
  }

  std::vector<Column> columns(const Layout& root, uint64_t rows) && {
    if (!root.optional && (root.kind == Kind::kStruct || root.kind == Kind::kTuple)) {
      columns_.emplace_back().rows = rows;  // Its fields are the batch's columns, and it has no node of its own.
      for (const Layout& child : root.children) add(child);
    } else {
      add(root);
    }
    return std::move(columns_);
  }

 private:
  using Pair = std::pair<uint64_t, uint64_t>;  // A node's rows and nulls, or a buffer's offset and size.

  uint64_t follow(uint64_t place) { return place + file_.load<uint32_t>(place); }

  uint64_t member(uint64_t table, int number) {
    const uint64_t vtable = table - file_.load<int32_t>(table);
    return follow(table + file_.load<uint16_t>(vtable + 4 + 2 * number));
  }

  // Last first.
  std::vector<Pair> pairs(uint64_t vector) {
    const OwnedBytes all = file_.read(vector + 4, uint64_t{16} * file_.load<uint32_t>(vector));
    std::vector<Pair> found;
    for (size_t end = all.bytes.size(); end > 0; end -= 16) {
      found.emplace_back(load_unaligned<uint64_t>(&all.bytes[end - 16]), load_unaligned<uint64_t>(&all.bytes[end - 8]));
    }
    return found;
  }

  Pair next(std::vector<Pair>& left) {
    file_.require(!left.empty(), "its columns do not match the schema");
    const Pair found = left.back();
    left.pop_back();
    return found;
  }

  Extent next_buffer() {
    const auto [offset, size] = next(buffers_);
    return {body_ + offset, size};
  }

  void add(const Layout& node) {
    const auto [rows, nulls] = next(nodes_);
    Column& column = columns_.emplace_back();
    column.rows = rows;
    if (node.kind == Kind::kNull) return;
    if (const Extent validity = next_buffer(); nulls) column.validity = validity;
    if (node.has_offsets()) column.offsets = next_buffer();
    if (node.has_elements() && !node.shape.empty()) next(nodes_), next_buffer();  // The items of a fixed-size list.
    if (node.has_elements() || node.kind == Kind::kText || node.kind == Kind::kBytes) column.values = next_buffer();
    for (const Layout& child : node.children) add(child);
  }

  CheckedFile& file_;
  uint64_t body_;
  std::vector<Pair> nodes_, buffers_;
  std::vector<Column> columns_;
};

struct ChunkInMemory {
  std::vector<std::shared_ptr<void>> owners;
  std::optional<Chunk> chunk;
};

// Reads the buffers of this subtree's columns, and points the columns at that memory.
void load_buffers(const Layout& node, CheckedFile& file, std::vector<Column>& columns, ChunkInMemory& loaded) {
  Column& column = columns[node.column];
  for (Extent* extent : {&column.validity, &column.offsets, &column.values}) {
    const OwnedBytes buffer = extent->size && node.kind != Kind::kNull ? file.buffer(*extent) : OwnedBytes();
    *extent = {reinterpret_cast<uintptr_t>(buffer.bytes.data()), buffer.bytes.size()};
    loaded.owners.push_back(buffer.owner);
  }
  for (const Layout& child : node.children) load_buffers(child, file, columns, loaded);
}

}  // namespace

std::shared_ptr<const Chunk> read_projected(const ChunkEntry& entry, const Layout& stored, const Projection& projection,
                                            const ChunkInput& input) {
  CheckedFile file(entry, input);
  const std::vector<Column> all =
      input.decompress ? BatchMessage(file).columns(stored, entry.rows) : file.index().columns;
  file.require(all.size() == stored.end_column(), "its columns do not match the schema");
  file.require(all.front().rows == entry.rows, "it does not have the rows that the manifest says");
  std::vector<Column> columns;
  for (const size_t number : projection.columns) columns.push_back(all.at(number));
  const auto loaded = std::make_shared<ChunkInMemory>();
  load_buffers(projection.to, file, columns, *loaded);
  return {loaded, &loaded->chunk.emplace(std::make_shared<const Bytes>(entry.name), std::move(columns), projection.to)};
}

}  // namespace pyloader
