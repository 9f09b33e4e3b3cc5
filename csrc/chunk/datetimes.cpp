#include "chunk/datetimes.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <string>

#include "common/error.h"

namespace pyloader {
namespace {

namespace chrono = std::chrono;

constexpr int64_t kSecond = 1'000'000, kDay = 86'400 * kSecond;  // In microseconds.
constexpr int64_t kMostDays = 11'000'000;                        // The calendar ends at the year 32767.
constexpr std::string_view kNumpyMagic = "\223NUMPY";
constexpr size_t kNumpyHeaderBytes = 128;

void add(Buffer& target, std::string_view text) { target.append(text.data(), text.size()); }

void add_number(Buffer& target, std::string_view before, int64_t value, int least_digits) {
  char digits[24];
  const char* const end = std::to_chars(digits, std::end(digits), value).ptr;
  add(target, before);
  for (auto count = end - digits; count < least_digits; ++count) target.push('0');
  target.append(digits, end - digits);
}

void spell_for_numpy(int64_t ticks, char kind, Buffer& target) {
  std::string header = std::string(kNumpyMagic) + '\1' + '\0' + 'v' + '\0' + "{'descr': '<" + kind +
                       "8[ns]', 'fortran_order': False, 'shape': (), }";
  header.resize(kNumpyHeaderBytes - 1, ' ');
  add(target, header + '\n');
  target.push(ticks);
}

class Text {
 public:
  explicit Text(std::string_view text) : rest_(text) {}

  bool skip(char expected) { return rest_.starts_with(expected) && (rest_.remove_prefix(1), true); }
  bool ended() const { return rest_.empty(); }

  static void require(bool condition) {
    if (!condition) throw DataError("it is not a date, a time or a duration in a unit from weeks to nanoseconds");
  }

  int64_t digits(size_t count) {
    require(rest_.size() >= count);
    int64_t value = 0;
    for (const char digit : rest_.substr(0, count))
      require(digit >= '0' && digit <= '9'), value = 10 * value + digit - '0';
    rest_.remove_prefix(count);
    return value;
  }

  // HH:MM, then maybe :SS and .ffffff. In microseconds.
  int64_t clock() {
    int64_t seconds = 3600 * digits(2);
    require(skip(':'));
    seconds += 60 * digits(2);
    if (skip(':')) seconds += digits(2);
    return seconds * kSecond + (skip('.') ? digits(6) : 0);
  }

  int64_t days() {
    const chrono::year year(digits(4));
    require(skip('-'));
    const chrono::month month(digits(2));
    require(skip('-'));
    const chrono::year_month_day date(year, month, chrono::day(digits(2)));
    require(date.ok());
    return chrono::sys_days(date).time_since_epoch().count();
  }

 private:
  std::string_view rest_;
};

std::optional<DateTime> read_numpy(std::string_view bytes) {
  constexpr std::pair<std::string_view, uint64_t> kUnits[] = {{"ns]", 1},
                                                              {"us]", 1000},
                                                              {"ms]", 1000'000},
                                                              {"s]", 1000 * kSecond},
                                                              {"m]", 60'000 * kSecond},
                                                              {"h]", 3600'000 * kSecond},
                                                              {"D]", 1000 * kDay},
                                                              {"W]", 7000 * kDay}};
  const size_t found = std::min(bytes.find("'<M8"), bytes.find("'<m8"));
  Text::require(bytes.size() == kNumpyHeaderBytes + 8 && found < kNumpyHeaderBytes);
  const auto ticks = load_unaligned<int64_t>(bytes.data() + kNumpyHeaderBytes);
  if (ticks == INT64_MIN) return std::nullopt;
  const auto unit =
      std::ranges::find_if(kUnits, [&](const auto& known) { return bytes.substr(found + 5).starts_with(known.first); });
  Text::require(unit != std::end(kUnits));
  return DateTime{ticks, unit->second};
}

}  // namespace

void format_datetime(int64_t ticks, uint64_t tick_nanos, Column::Spelling spelling, Buffer& target) {
  if (tick_nanos == 1) return spell_for_numpy(ticks, spelling <= Column::kUtcTimestamp ? 'M' : 'm', target);
  int64_t micros;
  if (__builtin_mul_overflow(ticks, static_cast<int64_t>(tick_nanos / 1000), &micros)) {
    return add_number(target, "ticks beyond any calendar: ", ticks, 0);
  }
  if (spelling == Column::kDuration) return add_number(target, "", micros, 0);
  const int64_t days = micros / kDay - (micros % kDay < 0), time = (micros % kDay + kDay) % kDay;
  if (std::abs(days) > kMostDays || (spelling == Column::kTime && days != 0)) {
    add_number(target, "<value out of range: ", spelling == Column::kDate ? days : micros, 0);
    return add(target, spelling == Column::kUtcTimestamp ? ">+00:00" : ">");
  }
  if (spelling != Column::kTime) {
    const chrono::year_month_day date{chrono::sys_days(chrono::days(days))};
    add_number(target, int{date.year()} < 0 ? "-" : "", std::abs(int{date.year()}), 4);
    add_number(target, "-", unsigned{date.month()}, 2);
    add_number(target, "-", unsigned{date.day()}, 2);
    if (spelling == Column::kDate) return;
  }
  add_number(target, spelling == Column::kTime ? "" : " ", time / kSecond / 3600, 2);
  add_number(target, ":", time / kSecond / 60 % 60, 2);
  add_number(target, ":", time / kSecond % 60, 2);
  add_number(target, ".", time % kSecond, 6);
  if (spelling == Column::kUtcTimestamp) add(target, "+00:00");
}

std::optional<DateTime> parse_datetime(std::string_view bytes) {
  if (bytes.starts_with(kNumpyMagic)) return read_numpy(bytes);
  int64_t micros = 0;
  const bool has_date = bytes.size() > 4 && bytes[4] == '-';
  if (!has_date && (bytes.size() < 3 || bytes[2] != ':')) {
    const auto [end, error] = std::from_chars(bytes.data(), bytes.data() + bytes.size(), micros);
    Text::require(error == std::errc() && end == bytes.data() + bytes.size());
    return DateTime{micros, 1000};
  }
  Text text(bytes);
  if (has_date) micros = text.days() * kDay;
  if (!has_date || text.skip('T') || text.skip(' ')) micros += text.clock();
  if (const int sign = text.skip('+') ? 1 : -text.skip('-')) micros -= sign * text.clock();
  Text::require(text.ended());
  return DateTime{micros, 1000};
}

}  // namespace pyloader
