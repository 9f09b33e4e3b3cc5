// The values of an index's columns that stand for bytes which lie elsewhere. docs/format.md specifies them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/buffer.h"

namespace pyloader {

struct Links {
  struct Archive {
    std::string path, name;
  };

  std::vector<size_t> columns;
  std::string folder;  // What paths are relative to. Empty if no link may be a path.
  uint64_t first_archive = 0;
  std::vector<Archive> archives;  // Those from that number on.

  // Replaces the link that lies at the end of `target`, from `start` on, by what it stands for.
  void follow(size_t start, Buffer& target) const;
};

}  // namespace pyloader
