#pragma once

#include <cstddef>
#include <cstdint>

#include "common/delivery.h"

namespace pyloader {

// Converts elements as torch does: floats round to the nearest even, and become integers by dropping their fraction.
// Throws StepError where torch would wrap around, or overflow to infinity. Booleans are a byte each. Neither side need
// be aligned.
using Cast = void (*)(const uint8_t* source, uint8_t* target, size_t count);

// Null unless both are booleans, integers or real floats. Of the kind 'x', the one of two bytes is taken as bfloat16.
Cast find_cast(DType from, DType to);

}  // namespace pyloader
