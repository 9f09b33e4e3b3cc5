#include "order/striped.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <utility>

#include "order/hash.h"

namespace pyloader {
namespace {

constexpr uint64_t kStripedLabel = uint64_t{1} << 38;
// The data is cut into so many, so that a lane leaps about its stripe even if that lies in a chunk or two.
constexpr uint64_t kPieces = 4096;
constexpr uint64_t kLongStripe = 16;  // In whole chunks.

std::atomic<uint64_t> next_serial{1};

// A keyed bijection of [0, size). Each position of a step lies in another block, with another key, so this must cost
// nothing to set up, as a Permutation does not.
template <bool kInverse = false>
[[gnu::always_inline]] inline uint64_t scatter(uint64_t size, uint64_t key, uint64_t value) {
  const int bits = std::bit_width(size - 1), low = bits / 2;
  const uint64_t masks[] = {(uint64_t{1} << low) - 1, (uint64_t{1} << (bits - low)) - 1};
  do {
    uint64_t halves[] = {value & masks[0], value >> low};
#pragma GCC unroll 4
    for (int step = 0; step < 4; ++step) {
      const int round = kInverse ? 3 - step : step, own = round % 2;
      halves[own] ^= scramble(key + 4 * halves[1 - own] + round) & masks[own];
    }
    value = halves[1] << low | halves[0];
  } while (value >= size);
  return value;
}

// The same, but the first and the last stay.
template <bool kInverse = false>
uint64_t scatter_inner(uint64_t size, uint64_t key, uint64_t value) {
  return value == 0 || value == size - 1 ? value : 1 + scatter<kInverse>(size - 2, key, value - 1);
}

// Ends that stay spare each lane a whole chunk. But they mix less, since two lanes then begin and end in one place.
bool keeps_ends(const Blocks& blocks, uint64_t lanes) {
  uint64_t chunks = 0;
  for (size_t chunk = 0; chunk < blocks.counts.size(); ++chunk) {
    if (blocks.chunks.count(chunk) == 0) continue;
    if (blocks.counts[chunk] != 1) return false;
    ++chunks;
  }
  return chunks < kLongStripe * lanes;
}

}  // namespace

StripedShuffle::StripedShuffle(const Blocks& blocks, uint64_t lanes, uint64_t key)
    : Arrangement(blocks.chunks.total(), lanes),
      chained_(blocks.chained),
      first_serial_(next_serial.fetch_add(lanes)),
      lanes_(lanes) {
  key = derive(key, kStripedLabel);
  offset_ = derive(key, 0) % std::max<uint64_t>(size(), 1);
  const Permutation owners(lanes, derive(key, 1));
  const bool ends_stay = keeps_ends(blocks, lanes);
  std::vector<Piece> own;
  for (uint64_t stripe = 0; stripe < lanes; ++stripe) {
    const uint64_t lane = owners(stripe), turns = size() / lanes + (lane < size() % lanes);
    own.clear();
    for (uint64_t left = turns; left > 0; left -= own.back().rows) {
      const uint64_t first = (offset_ + stored_.total()) % size(), chunk = blocks.chunks.find(first);
      const uint64_t stored = blocks.chunks.count(chunk), before = first - blocks.chunks.start(chunk);
      const uint64_t each = (stored - 1) / blocks.counts[chunk] + 1;
      const uint64_t most = chained_ ? stored : ((size() - 1) / kPieces / each + 1) * each;
      const uint64_t rows = std::min({left, stored - before, most - before % most});
      const uint64_t head = std::min(rows, each - before % each);
      own.push_back(
          {0, first, rows, each, head, 1 + (rows - head + each - 1) / each, derive(derive(key, 3), first), lane});
      stored_.add(rows);
    }
    const size_t before = pieces_.size();
    lanes_[lane] = {before, own.size(), turns, stripe % 2 == 1};
    where_.resize(before + own.size());
    const uint64_t own_key = derive(derive(key, 2), stripe);
    for (uint64_t visited = 0, place = 0; visited < own.size(); ++visited) {
      const size_t number = chained_    ? visited
                            : ends_stay ? scatter_inner(own.size(), own_key, visited)
                                        : scatter(own.size(), own_key, visited);
      where_[before + number] = pieces_.size();
      pieces_.push_back(own[number]);
      pieces_.back().place = std::exchange(place, place + own[number].rows);
    }
  }
}

StripedShuffle::Part StripedShuffle::part_of(const Piece& piece, uint64_t number, uint64_t visited) {
  const auto start = [&](uint64_t part) { return part ? piece.head + (part - 1) * piece.block_rows : 0; };
  const uint64_t first = piece.first + start(number), rows = std::min(piece.rows, start(number + 1)) - start(number);
  return {piece.place + start(visited), first, rows, derive(piece.key, first)};
}

StripedShuffle::Part StripedShuffle::part_at(const Lane& lane, uint64_t place) const {
  const Piece* piece = &pieces_[lane.first_piece];
  for (size_t left = lane.pieces; left > 1; left -= left / 2) piece += piece[left / 2].place <= place ? left / 2 : 0;
  const uint64_t visited = (place - piece->place + piece->block_rows - piece->head) / piece->block_rows;
  return part_of(*piece, scatter_inner(piece->parts, piece->key, visited), visited);
}

// In two passes, whose short loops let the processor work on several positions at once.
void StripedShuffle::resolve(std::span<uint64_t> positions, std::span<uint64_t>) const {
  constexpr size_t kGroup = 64;
  const int shift = std::countr_zero(lanes());
  Part parts[kGroup];
  // A lane stays in one part for many turns, and finding a part costs twice as much as the rest.
  struct Known {
    uint64_t lane = 0;  // Its serial number.
    Part part;
  };
  constexpr size_t kKnown = 1024;
  thread_local std::vector<Known> own(kKnown);
  Known* const known = own.data();
  for (size_t count; (count = std::min(kGroup, positions.size())); positions = positions.subspan(count)) {
    for (size_t i = 0; i < count; ++i) {
      const uint64_t number = positions[i] & (lanes() - 1), serial = first_serial_ + number;
      const uint64_t place = lanes_[number].flip(positions[i] >> shift);
      Known& last = known[serial % kKnown];
      if (last.lane != serial || place - last.part.place >= last.part.rows)
        last = {serial, part_at(lanes_[number], place)};
      parts[i] = last.part;
      positions[i] = place - parts[i].place;
    }
    for (size_t i = 0; i < count; ++i) {
      const uint64_t movable = parts[i].rows - chained_, offset = positions[i];
      positions[i] = parts[i].first + (offset < movable ? scatter(movable, parts[i].key, offset) : offset);
    }
  }
}

uint64_t StripedShuffle::position_of(uint64_t index) const {
  const Piece& piece = pieces_[where_[stored_.find((index + size() - offset_) % size())]];
  const uint64_t number = (index - piece.first + piece.block_rows - piece.head) / piece.block_rows;
  const Part part = part_of(piece, number, scatter_inner<true>(piece.parts, piece.key, number));
  const uint64_t movable = part.rows - chained_, offset = index - part.first;
  const uint64_t place = part.place + (offset < movable ? scatter<true>(movable, part.key, offset) : offset);
  return lanes_[piece.lane].flip(place) * lanes() + piece.lane;
}

Arrangement::Block StripedShuffle::block_at(uint64_t position, uint64_t) const {
  const Lane& lane = lanes_[position % lanes()];
  const Part part = part_at(lane, lane.flip(position / lanes()));
  return {std::min(lane.flip(part.place), lane.flip(part.place + part.rows - 1)), part.rows, part.first, part.rows};
}

}  // namespace pyloader
