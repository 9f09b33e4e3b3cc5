#include "gather/table_steps.h"

#include <algorithm>
#include <bit>

#include "chunk/datetimes.h"
#include "common/error.h"
#include "order/hash.h"

namespace pyloader {
namespace {

constexpr size_t kLongestQuote = 100;
constexpr int64_t kNotFound = INT64_MIN;

[[noreturn]] void refuse_unknown(const std::string& value) {
  throw StepError("the value " + value + " is not among those of its Lookup. Add it, or pass unknown");
}

// Each pass over the rows asks for what the next will read, so that their cache misses overlap.
class Cleaner {
 public:
  Cleaner(const Layout& node, std::span<const Row> rows, uint8_t* valid, size_t& fault)
      : node_(node), rows_(rows), valid_(valid), fault_(fault) {
    const uint64_t size = node.packed() ? 0 : node.row_elements * node.dtype.size;
    for (const auto [chunk, row] : rows) {
      const Column& at = chunk->column(node);
      node.has_offsets() ? chunk->prefetch_range(node, row)
                         : prefetch_line(chunk->bytes().address(at.values.offset + row * size));
      if (at.validity.size) prefetch_line(chunk->bytes().address(at.validity.offset + (at.validity_shift + row) / 8));
    }
    if (!node.optional) return;
    each_row([&node, valid](size_t i, const Chunk& chunk, const Column&, uint64_t row) {
      valid[i] = chunk.is_valid(node, row);
    });
  }

  void read_numbers(uint8_t* target) {
    const uint64_t count = node_.row_elements, size = count * node_.dtype.size;
    if (!node_.packed()) return size == 8 ? copy<8>(target) : size == 4 ? copy<4>(target) : copy<0>(target, size);
    each_row([&](size_t i, const Chunk& chunk, const Column& at, uint64_t row) {
      chunk.bytes().unpack_bits(8 * at.values.offset + at.value_shift + row * count, count, target + i * count,
                                scratch_);
    });
  }

  void look_up_numbers(const Lookup& lookup, int64_t* target) {
    Buffer stored;
    read_numbers(stored.extend(rows_.size() * node_.dtype.size));
    const DType wide{node_.dtype.kind == 'u' ? 'u' : 'i', 8};
    find_cast(node_.dtype, wide)(stored.data(), reinterpret_cast<uint8_t*>(target), rows_.size());
    each_valid(target, [&](size_t i, const Chunk&, const Column&, uint64_t) {
      const int64_t value = target[i];
      const int64_t* const found = lookup.find({reinterpret_cast<const char*>(&value), sizeof value});
      if (!found) refuse_unknown(node_.dtype.kind == 'u' ? std::to_string(uint64_t(value)) : std::to_string(value));
      return *found;
    });
  }

  void look_up_text(const Lookup& lookup, int64_t* target) {
    prefetch_values();
    const Column* last = nullptr;
    std::span<const int64_t> known;
    each_valid(target, [&](size_t, const Chunk& chunk, const Column& at, uint64_t row) {
      if (std::exchange(last, &at) != &at) known = remembered(chunk, lookup);
      if (!known.empty()) {
        if (const uint64_t code = chunk.code(at, row); code < known.size() && known[code] != kNotFound)
          return known[code];
      }
      const std::string_view value = text_of(chunk, chunk.range(node_, row));
      const int64_t* const found = lookup.find(value);
      if (!found) refuse_unknown("'" + std::string(value.substr(0, kLongestQuote)) + "'");
      return *found;
    });
  }

  void count_units(uint64_t unit_nanos, bool rounds, int64_t* target) {
    prefetch_values();
    each_valid(target, [&](size_t i, const Chunk& chunk, const Column& at, uint64_t row) -> int64_t {
      if (at.tick_nanos == unit_nanos) return chunk.ticks(at, row);
      const std::optional<DateTime> moment = at.has_ticks() ? DateTime{chunk.ticks(at, row), at.tick_nanos}
                                                            : parse_datetime(text_of(chunk, chunk.range(node_, row)));
      if (!moment) return valid_[i] = false;
      if (moment->tick_nanos == unit_nanos) return moment->ticks;
      const auto nanos = __int128{moment->ticks} * moment->tick_nanos, rest = nanos % unit_nanos;
      const auto units = nanos / unit_nanos - (rest < 0);
      if (rest && !rounds) throw StepError("it is finer than the unit of its column. Give Cast a unit");
      if (units != static_cast<int64_t>(units)) throw StepError("int64 cannot count it. Give Cast a coarser unit");
      return static_cast<int64_t>(units);
    });
  }

 private:
  template <class Visit>
  [[gnu::flatten]] void each_row(Visit visit) {
    const std::span<const Row> rows = rows_;
    const Layout& node = node_;
    size_t i = 0;
    try {
      for (; i < rows.size(); ++i) visit(i, *rows[i].chunk, rows[i].chunk->column(node), rows[i].number);
    } catch (const DataError&) {
      fault_ = i;
      throw;
    }
  }

  template <class Make>
  void each_valid(int64_t* target, Make make) {
    each_row([&, target](size_t i, const Chunk& chunk, const Column& at, uint64_t row) {
      target[i] = valid_[i] ? make(i, chunk, at, row) : 0;
    });
  }

  // A constant size compiles to one move.
  template <size_t kSize>
  void copy(uint8_t* target, size_t any_size = 0) {
    each_row([=](size_t i, const Chunk& chunk, const Column& at, uint64_t row) {
      const size_t size = kSize ? kSize : any_size;
      chunk.bytes().copy(at.values.offset + row * size, size, target + i * size);
    });
  }

  // A dictionary's are in the cache already.
  void prefetch_values() {
    each_row([&](size_t, const Chunk& chunk, const Column& at, uint64_t row) {
      if (!at.has_codes()) prefetch_line(chunk.bytes().address(at.values.offset + chunk.range(node_, row).begin));
    });
  }

  // The position for each of a chunk's codes, or nothing.
  std::span<const int64_t> remembered(const Chunk& chunk, const Lookup& lookup) {
    const Column& at = chunk.column(node_);
    if (!at.memo) return {};
    std::call_once(at.memo->made, [&] { remember(chunk, lookup, *at.memo); });
    return at.memo->lookup == lookup.fingerprint() ? at.memo->positions : std::span<const int64_t>();
  }

  [[gnu::noinline]] void remember(const Chunk& chunk, const Lookup& lookup, Memo& memo) {
    memo.lookup = lookup.fingerprint();
    try {
      for (uint64_t code = 0; code < chunk.column(node_).entries(); ++code) {
        const int64_t* const found = lookup.find(text_of(chunk, chunk.entry(node_, code)));
        memo.positions.push_back(found ? *found : kNotFound);
      }
    } catch (const DataError&) {  // The rows that have this value report it.
    }
  }

  std::string_view text_of(const Chunk& chunk, Range range) {
    const std::span<const uint8_t> bytes = chunk.value(node_, range, scratch_);
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }

  const Layout& node_;
  const std::span<const Row> rows_;
  uint8_t* const valid_;
  size_t& fault_;
  Buffer scratch_;
};

}  // namespace

inline Lookup::Key::Key(std::string_view value) : size(value.size()) {
  const auto* const bytes = reinterpret_cast<const uint8_t*>(value.data());
  if (size >= 8) {
    head = load_unaligned<uint64_t>(bytes), tail = load_unaligned<uint64_t>(bytes + size - 8);
  } else if (size >= 4) {
    head = load_unaligned<uint32_t>(bytes), tail = load_unaligned<uint32_t>(bytes + size - 4);
  } else if (size > 0) {
    head = bytes[0] | bytes[size / 2] << 8, tail = bytes[size - 1];
  }
}

inline size_t Lookup::slot_of(const Key& key, std::string_view value) const {
  const auto mix = [](uint64_t hash, uint64_t word) {
    const auto product = static_cast<unsigned __int128>(hash ^ word) * 0x9e3779b97f4a7c15;
    return static_cast<uint64_t>(product ^ product >> 64);
  };
  uint64_t hash = mix(key.size, key.head);
  for (size_t done = 8; done + 8 < key.size; done += 8) hash = mix(hash, load_unaligned<uint64_t>(value.data() + done));
  return mix(hash, key.tail);
}

Lookup::Lookup(const std::vector<std::pair<std::string, int64_t>>& positions, std::optional<int64_t> unknown)
    : slots_(std::bit_ceil(8 * positions.size() + 64)),
      unknown_(unknown),
      fingerprint_(derive(unknown.has_value(), unknown.value_or(0))) {
  for (const auto& [value, position] : positions) {
    entries_.push_back({Key(value), position, value});
    size_t slot = slot_of(entries_.back().key, value);
    while (slots_[slot &= slots_.size() - 1]) ++slot;
    slots_[slot] = entries_.size();
    fingerprint_ = derive(derive(fingerprint_, std::hash<std::string>()(value)), position);
  }
}

const int64_t* Lookup::find(std::string_view value) const {
  const Key key(value);
  for (size_t slot = slot_of(key, value); slots_[slot &= slots_.size() - 1]; ++slot) {
    const Entry& entry = entries_[slots_[slot] - 1];
    if (entry.key == key && (key.size <= 16 || entry.value == value)) return &entry.position;
  }
  return unknown_ ? &*unknown_ : nullptr;
}

void Cleaning::run(const Layout& node, std::span<const Row> rows, Buffer& target, std::vector<uint8_t>& valid,
                   size_t& next) const {
  valid.assign(rows.size(), node.kind != Kind::kNull);
  const size_t count = rows.size() * node.row_elements, size = dtype.size;
  uint8_t* const result = target.extend(count * size);
  if (node.kind != Kind::kNull) {
    Cleaner cleaner(node, rows, valid.data(), next);
    Buffer uncast;
    uint8_t* const made = cast ? uncast.extend(count * sizeof(int64_t)) : result;
    const auto numbers = reinterpret_cast<int64_t*>(made);
    if (lookup) {
      node.has_elements() ? cleaner.look_up_numbers(*lookup, numbers) : cleaner.look_up_text(*lookup, numbers);
    } else {
      unit_nanos ? cleaner.count_units(unit_nanos, rounds, numbers) : cleaner.read_numbers(made);
    }
    try {
      if (cast) cast(made, result, count);
    } catch (const StepError&) {  // What lies under a null need not fit.
      const size_t each = node.row_elements, made_size = lookup || unit_nanos ? sizeof(int64_t) : node.dtype.size;
      for (next = 0; next < rows.size(); ++next) {
        if (valid[next]) cast(made + next * each * made_size, result + next * each * size, each);
      }
    }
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
