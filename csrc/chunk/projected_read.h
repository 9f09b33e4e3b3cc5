// Reads some columns of a chunk that cannot be mapped, because it is compressed or lies at a URL.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "chunk/excerpt.h"
#include "chunk/index.h"

namespace pyloader {

struct ChunkInput {
  std::function<OwnedBytes(uint64_t offset, uint64_t size)> read;
  // Gives the `size` bytes that a buffer decodes to. Empty if the chunk is not compressed.
  std::function<OwnedBytes(const OwnedBytes& compressed, uint64_t size)> decompress;
};

// The chunk in memory, in the layout `projection.to`. Of the other columns, only what shares a checksum is read.
std::shared_ptr<const Chunk> read_projected(const ChunkEntry& entry, const Layout& stored, const Projection& projection,
                                            const ChunkInput& input);

}  // namespace pyloader
