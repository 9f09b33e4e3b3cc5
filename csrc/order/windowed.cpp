#include "order/windowed.h"

#include <algorithm>
#include <optional>

#include "order/hash.h"

namespace pyloader {
namespace {

constexpr uint64_t kTapeLabel = 1 << 8, kFirstChunkLabel = 2 << 8;  // Clear of a permutation's round numbers.

}  // namespace

Tape::Tape(const Boundaries& stored, uint64_t key) {
  const Permutation shuffle(stored.runs(), key);
  for (size_t place = 0; place < stored.runs(); ++place) {
    chunks.push_back(key ? shuffle(place) : place);
    items.add(stored.count(chunks.back()));
  }
}

WindowedShuffle::WindowedShuffle(const Boundaries& items, uint64_t pack_length, uint64_t lanes, uint64_t key)
    : Order(items.total() / std::max<uint64_t>(pack_length, 1), lanes),
      key_(key),
      tape_key_(derive(key, kTapeLabel) | 1),
      packed_(pack_length != 0) {
  Tape tape(items, tape_key_);
  for (size_t place = 0; place < tape.chunks.size(); ++place) {
    first_index_.push_back(packed_ ? rows_.total() : items.start(tape.chunks[place]));
    // A packed row belongs to the chunk that it starts in.
    const uint64_t end = tape.items.start(place + 1);
    rows_.add((packed_ ? std::min(size(), (end + pack_length - 1) / pack_length) : end) - rows_.total());
  }
  chunks_ = std::move(tape.chunks);
  for (uint64_t lane = 0; lane < lanes; ++lane)
    lane_rows_.add(size() / lanes + (reverse_bits(lane, lanes) < size() % lanes));
}

void WindowedShuffle::resolve(std::span<uint64_t> positions, std::span<uint64_t> variants) const {
  std::optional<Permutation> shuffle;
  size_t shuffled_place = SIZE_MAX;
  for (uint64_t& position : positions) {
    const uint64_t lane = reverse_bits(position % lanes(), lanes()), turn = position / lanes();
    const uint64_t row = lane % 2 ? lane_rows_.start(lane + 1) - 1 - turn : lane_rows_.start(lane) + turn;
    const size_t place = rows_.find(row);
    // A chunk's last packed row may reach into the next chunk, so it stays where that one is in memory too.
    const uint64_t offset = row - rows_.start(place), movable = rows_.count(place) - packed_;
    if (place != shuffled_place)
      shuffle.emplace(movable, derive(key_, kFirstChunkLabel + chunks_[shuffled_place = place]));
    position = first_index_[place] + (offset < movable ? (*shuffle)(offset) : offset);
  }
  if (packed_) std::ranges::fill(variants, tape_key_);
}

}  // namespace pyloader
