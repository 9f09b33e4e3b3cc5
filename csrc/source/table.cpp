#include "source/table.h"

namespace pyloader {

Table::Table(std::vector<ChunkEntry> entries, Layout layout, ReadOptions options)
    : entries_(std::move(entries)), layout_(std::move(layout)), options_(options), chunks_(entries_.size()) {
  for (const ChunkEntry& entry : entries_) rows_.add(entry.rows);
}

Table::Table(std::vector<std::unique_ptr<Chunk>> chunks) : chunks_(chunks.size()) {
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

void Table::locate(std::span<const uint64_t> indices, std::span<const uint64_t>, Row* rows, Holds& holds) const {
  for (uint64_t index : indices) {
    const size_t number = chunk_of(index);
    *rows++ = {&chunk(number, holds), index - rows_.start(number)};
  }
}

}  // namespace pyloader
