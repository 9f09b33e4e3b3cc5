#include "source/selection.h"

#include <algorithm>
#include <bit>

#include "order/hash.h"
#include "order/permutation.h"

namespace pyloader {
namespace {

class Listed final : public Choice {
 public:
  explicit Listed(Numbers rows) : Choice(rows.size()), rows_(std::move(rows)) {}

 private:
  void map(std::span<uint64_t> indices) const override {
    for (uint64_t& index : indices) index = rows_[index];
  }

  Numbers rows_;
};

class Stride final : public Choice {
 public:
  Stride(uint64_t first, int64_t step, uint64_t count) : Choice(count), first_(first), step_(step) {}
  bool is_monotonic() const override { return true; }

 private:
  void map(std::span<uint64_t> indices) const override {
    for (uint64_t& index : indices) index = first_ + index * step_;
  }

  uint64_t first_, step_;  // A negative step wraps round.
};

class Runs final : public Choice {
 public:
  Runs(Numbers firsts, Boundaries counts, uint64_t step)
      : Choice(counts.total()), firsts_(std::move(firsts)), counts_(std::move(counts)), step_(step) {}

 private:
  void map(std::span<uint64_t> indices) const override {
    for (uint64_t& index : indices) {
      const size_t run = counts_.find(index);
      index = firsts_[run] + (index - counts_.start(run)) * step_;
    }
  }

  Numbers firsts_;
  Boundaries counts_;
  uint64_t step_;
};

class Marked final : public Choice {
 public:
  Marked(Numbers words, uint64_t count)
      : Choice(count), words_(std::move(words)), shift_(std::bit_width(count / (words_.size() + 1))) {
    uint64_t seen = 0;
    for (size_t word = 0; word < words_.size(); ++word) {
      const uint64_t end = seen + std::popcount(words_[word]);
      for (uint64_t next; (next = starts_.size() << shift_) < end;) {
        starts_.push_back(64 * word + nth_bit(words_[word], next - seen));
      }
      seen = end;
    }
  }
  bool is_monotonic() const override { return true; }

 private:
  static constexpr uint64_t kOnes = 0x0101010101010101;
  static constexpr size_t kGroup = 32;  // Rows whose waits for memory overlap.

  // Byte i counts the set bits of bytes 0 to i.
  static uint64_t running_counts(uint64_t word) {
    word -= word >> 1 & 0x55 * kOnes;
    word = (word & 0x33 * kOnes) + (word >> 2 & 0x33 * kOnes);
    return ((word + (word >> 4)) & 0x0f * kOnes) * kOnes;
  }

  // The place of the set bit that has n others below it. Free of branches, which shuffled rows would mispredict.
  static uint64_t nth_bit(uint64_t word, uint64_t n) {
    constexpr uint64_t kHighs = kOnes << 7;
    // How many of eight rising sums are at most `limit`.
    const auto passed = [](uint64_t sums, uint64_t limit) {
      return ((((limit * kOnes | kHighs) - sums) & kHighs) >> 7) * kOnes >> 56;
    };
    const uint64_t sums = running_counts(word), byte = passed(sums, n);
    const uint64_t spread = (word >> 8 * byte & 0xff) * kOnes & 0x8040201008040201;
    const uint64_t bits = ((spread + (kHighs - kOnes)) & kHighs) >> 7;
    return 8 * byte + passed(bits * kOnes, n - (sums << 8 >> 8 * byte & 0xff));
  }

  void map(std::span<uint64_t> indices) const override {
    for (size_t first = 0; first < indices.size(); first += kGroup) {
      const auto group = indices.subspan(first, std::min(kGroup, indices.size() - first));
      for (const uint64_t index : group) __builtin_prefetch(&starts_[index >> shift_]);
      for (const uint64_t index : group) __builtin_prefetch(&words_[starts_[index >> shift_] / 64]);
      for (uint64_t& index : group) index = row(index);
    }
  }

  uint64_t row(uint64_t index) const {
    const uint64_t start = starts_[index >> shift_];
    uint64_t left = index - (index >> shift_ << shift_), word = start / 64;
    uint64_t bits = words_[word] & ~uint64_t{0} << start % 64;
    for (uint64_t here; (here = running_counts(bits) >> 56) <= left; bits = words_[++word]) left -= here;
    return 64 * word + nth_bit(bits, left);
  }

  Numbers words_;
  int shift_;
  std::vector<uint64_t> starts_;  // Of every 2^shift_-th chosen row, which is about one for each word.
};

class Part final : public Choice {
 public:
  Part(NumberPart part, uint64_t rows) : Choice(part.count(rows)), part_(std::move(part)) {}

 private:
  void map(std::span<uint64_t> indices) const override {
    for (uint64_t& index : indices) index = part_[index];
  }

  NumberPart part_;
};

class Shares final : public Choice {
 public:
  Shares(const std::vector<Share>& shares, Boundaries taken, uint64_t key)
      : Choice(taken.total()), taken_(std::move(taken)) {
    for (uint64_t first = 0; const Share& share : shares) {
      chunks_.push_back(
          {std::exchange(first, first + share.rows), share.skipped, {share.rows, derive(key, chunks_.size())}});
    }
  }

 private:
  struct Shuffled {
    uint64_t first, skipped;
    Permutation shuffle;
  };

  void map(std::span<uint64_t> indices) const override {
    for (uint64_t& index : indices) {
      const size_t number = taken_.find(index);
      const Shuffled& chunk = chunks_[number];
      index = chunk.first + chunk.shuffle(chunk.skipped + index - taken_.start(number));
    }
  }

  Boundaries taken_;
  std::vector<Shuffled> chunks_;
};

}  // namespace

void Choice::apply(std::span<uint64_t> indices) const {
  if (!indices.empty() && std::ranges::max(indices) >= size_) throw std::out_of_range("sample index out of range");
  map(indices);
}

std::shared_ptr<Choice> choose_listed(Numbers rows) { return std::make_shared<Listed>(std::move(rows)); }

std::shared_ptr<Choice> choose_range(uint64_t first, int64_t step, uint64_t count) {
  return std::make_shared<Stride>(first, step, count);
}

std::shared_ptr<Choice> choose_runs(Numbers firsts, Numbers counts, uint64_t step) {
  if (firsts.size() != counts.size()) throw std::invalid_argument("each run needs a count");
  return std::make_shared<Runs>(std::move(firsts), Boundaries({counts.begin(), counts.end()}), step);
}

std::shared_ptr<Choice> choose_marked(Numbers words) {
  uint64_t count = 0;
  for (const uint64_t word : words) count += std::popcount(word);
  return std::make_shared<Marked>(std::move(words), count);
}

std::shared_ptr<Choice> choose_part(NumberPart part, uint64_t rows) {
  return std::make_shared<Part>(std::move(part), rows);
}

std::shared_ptr<Choice> choose_shares(const std::vector<Share>& chunks, uint64_t key) {
  Boundaries taken;
  for (const Share& share : chunks) {
    if (share.skipped + share.taken > share.rows) throw std::invalid_argument("a share is larger than its chunk");
    taken.add(share.taken);
  }
  return std::make_shared<Shares>(chunks, std::move(taken), key);
}

}  // namespace pyloader
