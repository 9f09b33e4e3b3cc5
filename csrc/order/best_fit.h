#pragma once

#include <cstdint>
#include <span>

namespace pyloader {

// Puts items into few bins of this capacity: from the largest down, each into the fullest that has room for it.
// Replaces each size by its bin's number. Bins are numbered in the order of their first items.
void best_fit(std::span<uint64_t> sizes, uint64_t capacity);

}  // namespace pyloader
