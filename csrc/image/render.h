// Carries out a list of edits.
#pragma once

#include <span>

#include "image/edits.h"

namespace pyloader {

// A decoded file, or else an array's planes.
struct Pixels {
  const Picture* picture = nullptr;
  bool transposed = false;  // Whether the first window is on the picture as stored, and its result is then transposed.
  Planes planes;            // With a picture, only its channels count.
};

// `target` has the size and the channels that the edits give. The first of those is a window.
void render(const Pixels& source, std::span<const Edit> edits, const Planes& target, bool channels_last);

}  // namespace pyloader
