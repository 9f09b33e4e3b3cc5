// The index that a chunk file carries between its Arrow messages and its Arrow footer. See docs/format.md.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "chunk/chunk.h"

namespace pyloader {

// What the manifest says of a chunk file.
struct ChunkEntry {
  std::string path;
  uint64_t rows = 0, bytes = 0, index_offset = 0;
  uint32_t checksum = 0;  // Of everything from the index on.
  std::string name = {};  // For errors, if the file is a copy of one elsewhere.
};

struct ReadOptions {
  Access access = Access::kAuto;
  bool verify = true;
  bool verify_at_once = false;  // Rather than each block at its first touch.
  std::shared_ptr<const Links> links = {};
};

struct Index {
  int block_bits;
  std::vector<Column> columns;      // None for a compressed chunk.
  std::vector<uint32_t> checksums;  // One for each block before the index.
};

// Checks and interprets `tail`, which is the file from its index on. Errors call the file by `name`.
Index parse_index(const std::string& name, std::span<const uint8_t> tail, const ChunkEntry& entry);

// The index for a file that starts with `body`.
std::string encode_index(std::span<const uint8_t> body, std::span<const Column> columns);

// The whole file, checked.
Buffer read_chunk_file(const ChunkEntry& entry, bool verify);

// Checks length, then checksum, and only then interprets the index.
std::unique_ptr<Chunk> open_chunk(const ChunkEntry& entry, const Layout& layout, ReadOptions options);

}  // namespace pyloader
