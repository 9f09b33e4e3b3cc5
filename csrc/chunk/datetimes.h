// Dates, times and durations: between counts of ticks, and the bytes that the built-in codecs store.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "chunk/chunk.h"

namespace pyloader {

// Since 1970 in UTC, since midnight, or long.
struct DateTime {
  int64_t ticks;
  uint64_t tick_nanos;
};

// Nanoseconds are spelled as numpy's scalar, and coarser ticks as text. Stored resume states rely on this spelling.
void format_datetime(int64_t ticks, uint64_t tick_nanos, Column::Spelling spelling, Buffer& target);

// Nothing for numpy's NaT. Throws DataError if these bytes are no date, time or duration.
std::optional<DateTime> parse_datetime(std::string_view bytes);

}  // namespace pyloader
