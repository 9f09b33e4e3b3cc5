#include "order/number_split.h"

#include <algorithm>
#include <stdexcept>

#include "order/hash.h"

namespace pyloader {
namespace {

uint64_t multiply_add_divide(uint64_t a, uint64_t b, uint64_t addend, uint64_t divisor) {
  const auto sum = static_cast<__uint128_t>(a) * b + addend;
  return sum >> 64 ? static_cast<uint64_t>(sum / divisor) : static_cast<uint64_t>(sum) / divisor;
}

// Goes down the tree of parts to the one where `choose` leads. It gets each node's strata, and its first right part.
template <class Choose>
size_t descend(std::span<const Cut> cuts, uint64_t key, Choose choose) {
  size_t low = 0, high = cuts.size() + 1;
  while (high - low > 1) {
    const size_t middle = (low + high) / 2;
    (choose(Strata(cuts[middle - 1], derive(key, middle)), middle) == Strata::kLeft ? high : low) = middle;
  }
  return low;
}

}  // namespace

Strata::Strata(Cut cut, uint64_t key) : whole_(cut.second), key_(derive(key, 1)) {
  const uint64_t left = cut.first, right = whole_ - left;
  if (left == 0 || left >= whole_) throw std::invalid_argument("a cut leaves one side nothing");
  smaller_ = left < right ? kLeft : kRight;
  share_ = std::min(left, right);
  phase_ = derive(key, 0) % share_;
}

uint64_t Strata::stratum(uint64_t item, uint64_t items) const {
  return multiply_add_divide(item, share_, share_ - phase_ - 1, items);
}

uint64_t Strata::pick(uint64_t stratum) const {
  const uint64_t begin = multiply_add_divide(stratum, whole_, phase_, share_);
  const uint64_t end = multiply_add_divide(stratum + 1, whole_, phase_, share_);
  return begin + static_cast<uint64_t>(static_cast<__uint128_t>(derive(key_, stratum)) * (end - begin) >> 64);
}

Strata::Dealt Strata::deal(uint64_t number) const {
  const uint64_t own = stratum(number, whole_), picked = pick(own);
  if (number == picked) return {smaller_, own};
  return {smaller_ == kLeft ? kRight : kLeft, number - own - (number > picked)};
}

uint64_t Strata::number(Dealt dealt) const {
  if (dealt.side == smaller_) return pick(dealt.index);
  const uint64_t own = stratum(dealt.index, whole_ - share_), number = dealt.index + own;
  return number + (number >= pick(own));
}

uint64_t Strata::count(Side side, uint64_t end) const {
  const Dealt next = deal(end);
  return next.side == side ? next.index : end - next.index;
}

size_t part_of_number(std::span<const Cut> cuts, uint64_t key, uint64_t number) {
  return descend(cuts, key, [&](const Strata& strata, size_t) {
    const Strata::Dealt dealt = strata.deal(number);
    number = dealt.index;
    return dealt.side;
  });
}

NumberPart::NumberPart(std::span<const Cut> cuts, uint64_t key, size_t part) {
  descend(cuts, key, [&](const Strata& strata, size_t middle) {
    path_.push_back({strata, part < middle ? Strata::kLeft : Strata::kRight});
    return path_.back().side;
  });
}

uint64_t NumberPart::count(uint64_t end) const {
  for (const Turn& turn : path_) end = turn.strata.count(turn.side, end);
  return end;
}

uint64_t NumberPart::operator[](uint64_t index) const {
  for (auto turn = path_.rbegin(); turn != path_.rend(); ++turn) index = turn->strata.number({turn->side, index});
  return index;
}

}  // namespace pyloader
