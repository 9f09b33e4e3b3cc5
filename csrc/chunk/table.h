#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "chunk/index.h"
#include "chunk/source.h"
#include "order/boundaries.h"

namespace pyloader {

// Chunks that stay open for as long as the table lives. It takes no lock, so a forked child can go on using it.
class Table final : public Source {
 public:
  // Files, each opened by the first thread that needs it.
  Table(std::vector<ChunkEntry> entries, Layout layout, ReadOptions options);
  explicit Table(std::vector<std::unique_ptr<Chunk>> chunks);
  ~Table() override;

  uint64_t size() const override { return rows_.total(); }
  void locate(std::span<const uint64_t> indices, Row* rows, Holds& holds) const override;

 private:
  const Chunk* open(size_t number) const;

  std::vector<ChunkEntry> entries_;
  Layout layout_;
  ReadOptions options_;
  Boundaries rows_;
  mutable std::vector<std::atomic<const Chunk*>> chunks_;
};

}  // namespace pyloader
