#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "chunk/chunk.h"

namespace pyloader {

// Chunks that stay in memory only while a batch is being gathered from them.
using Holds = std::vector<std::shared_ptr<const Chunk>>;

// Finds samples by index. Any number of threads may call it at once.
class Source {
 public:
  virtual ~Source() = default;
  virtual uint64_t size() const = 0;
  // The rows stay valid as long as both this source and `holds`.
  virtual void locate(std::span<const uint64_t> indices, Row* rows, Holds& holds) const = 0;
};

}  // namespace pyloader
