#include "source/groups.h"

#include <algorithm>

namespace pyloader {

Windows::Windows(Numbers starts, std::span<const int64_t> offsets) : starts_(std::move(starts)) {
  for (const int64_t offset : offsets) {
    const bool follows = !runs_.empty() && runs_.back().offset + runs_.back().count == offset;
    follows ? void(++runs_.back().count) : runs_.push_back({offset, 1});
  }
}

template <class Visit>
void Windows::for_each_run(uint64_t index, Visit visit) const {
  const auto next = std::ranges::upper_bound(starts_, index);
  const int64_t low = next[-1], high = *next;
  for (const Run& run : runs_) {
    int64_t at = static_cast<int64_t>(index) + run.offset;
    const int64_t end = at + run.count;
    for (; at < std::min(low, end); ++at) visit(Range{next[-1], 1}, true);
    if (const int64_t inside = std::min(high, end) - at; inside > 0) {
      visit(Range{static_cast<uint64_t>(std::exchange(at, at + inside)), static_cast<uint64_t>(inside)}, false);
    }
    for (; at < end; ++at) visit(Range{*next - 1, 1}, true);
  }
}

void Windows::list(uint64_t index, std::vector<Range>& runs) const {
  for_each_run(index, [&](Range rows, bool) { runs.push_back(rows); });
}

void Windows::mark_padding(uint64_t index, uint8_t* flags) const {
  for_each_run(index, [&](Range rows, bool is_padding) { flags = std::fill_n(flags, rows.count, is_padding); });
}

}  // namespace pyloader
