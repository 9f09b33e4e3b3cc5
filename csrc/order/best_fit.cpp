#include "order/best_fit.h"

#include <algorithm>
#include <set>
#include <stdexcept>
#include <vector>

namespace pyloader {

void best_fit(std::span<uint64_t> sizes, uint64_t capacity) {
  std::vector<std::pair<uint64_t, size_t>> items;
  for (uint64_t size : sizes) items.emplace_back(size, items.size());
  std::ranges::stable_sort(items, std::greater(), &std::pair<uint64_t, size_t>::first);
  if (items.empty()) return;
  if (items.front().first > capacity) throw std::invalid_argument("an item is larger than a bin");

  std::set<std::pair<uint64_t, uint64_t>> open;  // The room that is left, and the bin.
  uint64_t bins = 0;
  for (const auto& [size, item] : items) {
    const auto found = open.lower_bound({size, 0});
    const auto [room, bin] = found == open.end() ? std::pair(capacity, bins++) : *found;
    if (found != open.end()) open.erase(found);
    if (room - size >= items.back().first) open.emplace(room - size, bin);
    sizes[item] = bin;
  }

  std::vector<uint64_t> numbers(bins, bins);
  for (uint64_t next = 0; uint64_t& bin : sizes) bin = numbers[bin] == bins ? numbers[bin] = next++ : numbers[bin];
}

}  // namespace pyloader
