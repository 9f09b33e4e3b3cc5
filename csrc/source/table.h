#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "chunk/files_read.h"
#include "chunk/index.h"
#include "source/source.h"

namespace pyloader {

// Chunks that stay open for as long as the table lives. It takes no lock, so a forked child can go on using it.
class Table final : public ChunkSource {
 public:
  // Files, each opened by the first thread that needs it.
  Table(std::vector<ChunkEntry> entries, Layout layout, ReadOptions options, double row_bytes = 0);
  explicit Table(std::vector<std::unique_ptr<Chunk>> chunks, double row_bytes = 0);
  ~Table() override;

  void locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
              Holds& holds) const override;
  const Chunk& chunk(size_t number, Holds& holds) const override;
  void notice_changes() const override;

 private:
  const Chunk& find(size_t number, FilesRead* files) const;
  const Chunk* open(size_t number) const;

  std::vector<ChunkEntry> entries_;
  Layout layout_;
  ReadOptions options_;
  bool has_files_ = true;
  mutable std::vector<std::atomic<const Chunk*>> chunks_;
};

}  // namespace pyloader
