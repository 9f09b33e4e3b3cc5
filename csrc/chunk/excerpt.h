// Chunks whose memory is their own.
#pragma once

#include <memory>
#include <span>

#include "chunk/chunk.h"
#include "chunk/column_builder.h"

namespace pyloader {

// `memory` only names it in errors.
std::shared_ptr<const Chunk> to_chunk(ColumnBuilder builder, const Layout& layout, std::shared_ptr<const Bytes> memory);

// A copy of these rows, in this order, which lets their chunk be freed.
std::shared_ptr<const Chunk> excerpt(const Chunk& chunk, const Layout& layout, std::span<const uint64_t> rows);

}  // namespace pyloader
