// Which part of a split a row's number falls into. docs/format.md specifies it, and users' validation sets rely on it.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace pyloader {

// The fraction of the rows that goes to the left side, strictly between 0 and 1.
using Cut = std::pair<uint64_t, uint64_t>;  // Its numerator and denominator.

// Deals the numbers 0, 1, 2, ... to two sides. They are cut into the shortest runs, or strata, of which the smaller
// side can take one each. So the first n numbers are dealt alike, and in proportion, however many follow.
class Strata {
 public:
  enum Side : bool { kLeft, kRight };
  struct Dealt {
    Side side;
    uint64_t index;  // Among that side's numbers.
  };

  Strata(Cut cut, uint64_t key);

  Dealt deal(uint64_t number) const;
  // The inverse of deal.
  uint64_t number(Dealt dealt) const;
  // How many of the numbers below `end` this side has.
  uint64_t count(Side side, uint64_t end) const;

 private:
  // The stratum that holds an item, where `share_` strata hold `items` in all.
  uint64_t stratum(uint64_t item, uint64_t items) const;
  // The number that the smaller side takes.
  uint64_t pick(uint64_t stratum) const;

  Side smaller_;
  uint64_t share_, whole_, phase_, key_;
};

// The part that a number falls into. Parts are halved recursively; `cuts[i]` divides those up to i from those after.
size_t part_of_number(std::span<const Cut> cuts, uint64_t key, uint64_t number);

// The numbers of one part, in rising order.
class NumberPart {
 public:
  NumberPart(std::span<const Cut> cuts, uint64_t key, size_t part);

  uint64_t count(uint64_t end) const;
  uint64_t operator[](uint64_t index) const;

 private:
  struct Turn {
    Strata strata;
    Strata::Side side;
  };

  std::vector<Turn> path_;
};

}  // namespace pyloader
