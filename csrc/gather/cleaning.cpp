#include "gather/cleaning.h"

#include <algorithm>
#include <bit>

#include "chunk/moments.h"
#include "common/error.h"

namespace pyloader {
namespace {

constexpr size_t kLongestQuote = 100;

uint64_t hash_of(std::string_view value) {
  const auto mix = [](uint64_t hash, uint64_t word) { return std::rotr((hash ^ word) * 0x9e3779b97f4a7c15, 32); };
  const char* const bytes = value.data();
  const size_t size = value.size();
  if (size < 4)
    return size ? mix(size, uint8_t(bytes[0]) << 8 | uint8_t(bytes[size / 2]) << 16 | uint8_t(bytes[size - 1]) << 24)
                : 0;
  // Words overlap at the end, which spares a loop over single bytes.
  if (size < 8) return mix(mix(size, load_unaligned<uint32_t>(bytes)), load_unaligned<uint32_t>(bytes + size - 4));
  uint64_t hash = size;
  for (size_t done = 0; done + 8 < size; done += 8) hash = mix(hash, load_unaligned<uint64_t>(bytes + done));
  return mix(mix(hash, load_unaligned<uint64_t>(bytes + size - 8)), 0);
}

std::string_view text_of(const Row& row, const Layout& node, Range range, Buffer& scratch) {
  const std::span<const uint8_t> bytes = row.chunk->value(node, range, scratch);
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

[[noreturn]] void refuse_unknown(const std::string& value) {
  throw StepError("the value " + value + " is not among those of its Lookup. Add it, or pass unknown");
}

// Each pass over the rows asks for what the next will read, so that their cache misses overlap.
class Cleaner {
 public:
  Cleaner(const Layout& node, std::span<const Row> rows, std::vector<uint8_t>& valid, size_t& next)
      : node_(node), rows_(rows), valid_(valid), next_(next) {
    valid.assign(rows.size(), node.kind != Kind::kNull);
    if (node.kind == Kind::kNull) return;
    const uint64_t each = node.packed() ? 0 : node.row_elements * node.dtype.size;
    for (next = 0; next < rows.size(); ++next) {
      const auto [chunk, number] = rows[next];
      node.has_offsets() ? chunk->prefetch_range(node, number)
                         : prefetch_line(chunk->bytes().address(chunk->column(node).values.offset + number * each));
      if (node.optional) valid[next] = chunk->is_valid(node, number);
    }
  }

  void read_numbers(uint8_t* target) {
    const uint64_t count = node_.row_elements, size = count * node_.dtype.size;
    if (!node_.packed()) return size == 8 ? copy(target, 8) : size == 4 ? copy(target, 4) : copy(target, size);
    for (next_ = 0; next_ < rows_.size(); ++next_) {
      const auto [chunk, number] = rows_[next_];
      const Column& at = chunk->column(node_);
      chunk->bytes().unpack_bits(8 * at.values.offset + at.value_shift + number * count, count, target + next_ * count,
                                 scratch_);
    }
  }

  void look_up_numbers(const Lookup& lookup, int64_t* target) {
    Buffer stored;
    read_numbers(stored.extend(rows_.size() * node_.dtype.size));
    find_cast(node_.dtype, {'i', 8, 0})(stored.data(), reinterpret_cast<uint8_t*>(target), rows_.size());
    for_valid(target, [&](const Row&) {
      const int64_t value = target[next_];
      const std::optional<int64_t> found = lookup.find({reinterpret_cast<const char*>(&value), sizeof value});
      if (!found) refuse_unknown(node_.dtype.kind == 'u' ? std::to_string(uint64_t(value)) : std::to_string(value));
      return *found;
    });
  }

  void look_up_text(const Lookup& lookup, int64_t* target) {
    const std::vector<Range> ranges = find_values();
    for_valid(target, [&](const Row& row) {
      const std::string_view value = text_of(row, node_, ranges[next_], scratch_);
      const std::optional<int64_t> found = lookup.find(value);
      if (!found) refuse_unknown("'" + std::string(value.substr(0, kLongestQuote)) + "'");
      return *found;
    });
  }

  void count_units(uint64_t unit_nanos, bool rounds, int64_t* target) {
    const std::vector<Range> ranges = find_values();
    for_valid(target, [&](const Row& row) -> int64_t {
      const Column& at = row.chunk->column(node_);
      const std::optional<Moment> moment = at.has_ticks() ? Moment{row.chunk->ticks(at, row.number), at.tick_nanos}
                                                          : read_moment(text_of(row, node_, ranges[next_], scratch_));
      if (!moment) return valid_[next_] = false;
      if (moment->tick_nanos == unit_nanos) return moment->ticks;
      const auto nanos = __int128{moment->ticks} * moment->tick_nanos, rest = nanos % unit_nanos;
      const auto units = nanos / unit_nanos - (rest < 0);
      if (rest && !rounds) throw StepError("it is finer than the unit of its column. Give Cast a unit");
      if (units != static_cast<int64_t>(units)) throw StepError("int64 cannot count it. Give Cast a coarser unit");
      return static_cast<int64_t>(units);
    });
  }

 private:
  [[gnu::always_inline]] void copy(uint8_t* target, size_t size) {
    for (next_ = 0; next_ < rows_.size(); ++next_) {
      const auto [chunk, number] = rows_[next_];
      chunk->bytes().copy(chunk->column(node_).values.offset + number * size, size, target + next_ * size);
    }
  }

  std::vector<Range> find_values() {
    std::vector<Range> ranges(rows_.size());
    for (next_ = 0; next_ < rows_.size(); ++next_) {
      if (!valid_[next_]) continue;
      const auto [chunk, number] = rows_[next_];
      ranges[next_] = chunk->range(node_, number);
      prefetch_line(chunk->bytes().address(chunk->column(node_).values.offset + ranges[next_].begin));
    }
    return ranges;
  }

  template <class Make>
  void for_valid(int64_t* target, Make make) {
    for (next_ = 0; next_ < rows_.size(); ++next_) target[next_] = valid_[next_] ? make(rows_[next_]) : 0;
  }

  const Layout& node_;
  std::span<const Row> rows_;
  std::vector<uint8_t>& valid_;
  size_t& next_;
  Buffer scratch_;
};

}  // namespace

Lookup::Lookup(std::vector<std::pair<std::string, int64_t>> positions, std::optional<int64_t> unknown)
    : positions_(std::move(positions)), slots_(std::bit_ceil(4 * positions_.size() + 64)), unknown_(unknown) {
  for (uint32_t place = 0; place < positions_.size(); ++place) {
    size_t slot = hash_of(positions_[place].first);
    while (slots_[slot &= slots_.size() - 1]) ++slot;
    slots_[slot] = place + 1;
  }
}

std::optional<int64_t> Lookup::find(std::string_view value) const {
  for (size_t slot = hash_of(value); slots_[slot &= slots_.size() - 1]; ++slot) {
    if (const auto& [known, position] = positions_[slots_[slot] - 1]; known == value) return position;
  }
  return unknown_;
}

void Cleaning::run(const Layout& node, std::span<const Row> rows, Buffer& target, std::vector<uint8_t>& valid,
                   size_t& next) const {
  Cleaner cleaner(node, rows, valid, next);
  const size_t count = rows.size() * node.row_elements, size = dtype.size;
  uint8_t* const result = target.extend(count * size);
  if (node.kind != Kind::kNull) {
    Buffer uncast;
    uint8_t* const made = cast ? uncast.extend(count * sizeof(int64_t)) : result;
    const auto numbers = reinterpret_cast<int64_t*>(made);
    if (lookup) {
      node.has_elements() ? cleaner.look_up_numbers(*lookup, numbers) : cleaner.look_up_text(*lookup, numbers);
    } else {
      unit_nanos ? cleaner.count_units(unit_nanos, rounds, numbers) : cleaner.read_numbers(made);
    }
    if (cast) cast(made, result, count);
  }
  for (auto null = valid.begin(); (null = std::find(null, valid.end(), 0)) != valid.end(); ++null) {
    next = null - valid.begin();
    if (!fill) throw StepError("it is null. Add a FillNull");
    for (size_t i = 0; i < node.row_elements; ++i) {
      std::memcpy(result + (next * node.row_elements + i) * size, fill->data(), size);
    }
  }
}

}  // namespace pyloader
