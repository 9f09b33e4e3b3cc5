#include "source/needs.h"

#include <algorithm>
#include <tuple>

#include "source/packer.h"

namespace pyloader {
namespace {

constexpr double kLongestGap = 64 << 10, kLongestRequest = 2 << 20;

double unit_bytes(const Need& need) {
  return std::max(1.0, need.packer ? need.packer->token_bytes() : need.source->row_bytes());
}

}  // namespace

uint64_t bytes_of(const Need& need) { return static_cast<uint64_t>(need.range.count * unit_bytes(need)); }

std::vector<Need> as_requests(std::vector<Need> needs) {
  const auto chunk_of = [](const Need& need) { return std::tuple(need.source, need.packer, need.number); };
  std::ranges::sort(needs, {}, [&](const Need& need) { return std::pair(chunk_of(need), need.range.begin); });
  std::vector<Need> requests;
  for (auto next = needs.begin(); next != needs.end();) {
    Need need = *next;
    const uint64_t begin = need.range.begin, gap = static_cast<uint64_t>(kLongestGap / unit_bytes(need));
    uint64_t end = begin;
    for (; next != needs.end() && chunk_of(*next) == chunk_of(need) && next->range.begin <= end + gap; ++next) {
      end = std::max(end, next->range.begin + next->range.count);
    }
    const uint64_t parts = static_cast<uint64_t>((end - begin) * unit_bytes(need) / kLongestRequest) + 1;
    for (uint64_t at = begin, each = (end - begin + parts - 1) / parts; at < end; at += each) {
      requests.emplace_back(need).range = {at, std::min(each, end - at)};
    }
  }
  return requests;
}

void read_ahead(const Need& need, const Nodes& nodes, Pins& pins) {
  claim_bus_errors();
  Holds holds{{}, Cancellation::flag(), true};
  const Chunk& chunk = need.source->chunk(need.number, holds);
  pins.insert(pins.end(), holds.chunks.begin(), holds.chunks.end());
  if (need.packer) return need.packer->read_ahead(chunk, need.range, pins);
  for (const Layout& node : nodes) chunk.read_ahead(node, need.range, pins);
}

}  // namespace pyloader
