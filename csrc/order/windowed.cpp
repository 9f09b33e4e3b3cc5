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
    : Arrangement(items.total() / std::max<uint64_t>(pack_length, 1), lanes),
      key_(key),
      tape_key_(derive(key, kTapeLabel) | 1),
      packed_(pack_length != 0),
      places_(items.runs()),
      stored_(items) {
  Tape tape(items, tape_key_);
  for (size_t place = 0; place < tape.chunks.size(); ++place) {
    places_[tape.chunks[place]] = place;
    first_index_.push_back(packed_ ? rows_.total() : items.start(tape.chunks[place]));
    // A packed row belongs to the chunk that it starts in.
    const uint64_t end = tape.items.start(place + 1);
    rows_.add((packed_ ? std::min(size(), (end + pack_length - 1) / pack_length) : end) - rows_.total());
  }
  chunks_ = std::move(tape.chunks);
  for (uint64_t lane = 0; lane < lanes; ++lane)
    lane_rows_.add(size() / lanes + (reverse_bits(lane, lanes) < size() % lanes));
}

// A chunk's last packed row may reach into the next chunk, so it stays where that one is in memory too.
Permutation WindowedShuffle::shuffle_within(size_t place) const {
  return {rows_.count(place) - packed_, derive(key_, kFirstChunkLabel + chunks_[place])};
}

uint64_t WindowedShuffle::row_at(uint64_t position) const {
  const uint64_t lane = reverse_bits(position % lanes(), lanes()), turn = position / lanes();
  return lane % 2 ? lane_rows_.start(lane + 1) - 1 - turn : lane_rows_.start(lane) + turn;
}

// A whole chunk. Its turns may wrap round, if it begins in the lane before.
Arrangement::Block WindowedShuffle::block_at(uint64_t position, uint64_t) const {
  const uint64_t row = row_at(position), place = rows_.find(row);
  const bool backwards = reverse_bits(position % lanes(), lanes()) % 2;
  const uint64_t done = backwards ? rows_.start(place + 1) - 1 - row : row - rows_.start(place);
  return {position / lanes() - done, rows_.count(place), first_index_[place], rows_.count(place), packed_ * tape_key_};
}

void WindowedShuffle::resolve(std::span<uint64_t> positions, std::span<uint64_t> variants) const {
  std::optional<Permutation> shuffle;
  size_t shuffled_place = SIZE_MAX;
  for (uint64_t& position : positions) {
    const uint64_t row = row_at(position);
    const size_t place = rows_.find(row);
    const uint64_t offset = row - rows_.start(place), movable = rows_.count(place) - packed_;
    if (place != shuffled_place) shuffle = shuffle_within(shuffled_place = place);
    position = first_index_[place] + (offset < movable ? (*shuffle)(offset) : offset);
  }
  if (packed_) std::ranges::fill(variants, tape_key_);
}

uint64_t WindowedShuffle::position_of(uint64_t index) const {
  const size_t place = packed_ ? rows_.find(index) : places_[stored_.find(index)];
  const uint64_t offset = index - first_index_[place], movable = rows_.count(place) - packed_;
  const uint64_t row = rows_.start(place) + (offset < movable ? shuffle_within(place).invert(offset) : offset);
  const uint64_t lane = lane_rows_.find(row);
  const uint64_t turn = lane % 2 ? lane_rows_.start(lane + 1) - 1 - row : row - lane_rows_.start(lane);
  return turn * lanes() + reverse_bits(lane, lanes());
}

}  // namespace pyloader
