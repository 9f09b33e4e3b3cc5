#include "source/table.h"

#include <algorithm>
#include <bit>

namespace pyloader {

Table::Table(std::vector<ChunkEntry> entries, Layout layout, ReadOptions options, double row_bytes)
    : entries_(std::move(entries)), layout_(std::move(layout)), options_(options), chunks_(entries_.size()) {
  row_bytes_ = row_bytes;
  if (options_.links && std::ranges::any_of(options_.links->archives, [](const auto& one) { return !!one.pages; })) {
    reading_ = Reading::kRanges;
  }
  for (const ChunkEntry& entry : entries_) rows_.add(entry.rows);
}

Table::Table(std::vector<std::unique_ptr<Chunk>> chunks, double row_bytes) : chunks_(chunks.size()) {
  row_bytes_ = row_bytes;
  has_files_ = std::ranges::any_of(chunks, [](const auto& chunk) { return chunk->bytes().has_files(); });
  for (const auto& chunk : chunks) rows_.add(chunk->rows());
  for (size_t i = 0; i < chunks.size(); ++i) chunks_[i] = chunks[i].release();
}

Table::~Table() {
  for (const auto& chunk : chunks_) delete chunk.load();
}

// Threads that race to open a chunk all do the work, and all but the first throw theirs away.
const Chunk* Table::open(size_t number) const {
  std::unique_ptr<Chunk> mine = open_chunk(entries_[number], layout_, options_);
  const Chunk* theirs = nullptr;
  return chunks_[number].compare_exchange_strong(theirs, mine.get()) ? mine.release() : theirs;
}

void Table::notice_changes() const {
  for (const auto& slot : chunks_) {
    if (const Chunk* chunk = slot.load(std::memory_order_acquire)) chunk->bytes().notice_changes();
  }
}

inline const Chunk& Table::find(size_t number, FilesRead* files) const {
  const Chunk* found = chunks_[number].load(std::memory_order_acquire);
  if (!found) found = open(number);
  if (files) files->note(found->bytes());
  return *found;
}

const Chunk& Table::chunk(size_t number, Holds&) const {
  return find(number, has_files_ ? FilesRead::current() : nullptr);
}

// Noting a file for each row would mispredict a branch for each. So the chunks are marked in a bitmap first.
void Table::locate(std::span<const uint64_t> indices, std::span<const uint64_t>, Row* rows, Holds&) const {
  FilesRead* const files = has_files_ ? FilesRead::current() : nullptr;
  constexpr size_t kMostWords = 256;
  uint64_t used[kMostWords];
  const size_t words = std::min(chunks_.size() / 64 + 1, kMostWords);
  std::fill_n(used, words, 0);
  for (uint64_t index : indices) {
    const size_t number = chunk_of(index);
    const bool has_bit = number < 64 * kMostWords;
    if (has_bit) used[number / 64] |= uint64_t{1} << number % 64;
    *rows++ = {&find(number, has_bit ? nullptr : files), index - rows_.start(number)};
  }
  for (size_t word = 0; files && word < words; ++word) {
    for (uint64_t bits = used[word]; bits; bits &= bits - 1) find(64 * word + std::countr_zero(bits), files);
  }
}

}  // namespace pyloader
