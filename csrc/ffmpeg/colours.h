#pragma once

#include "ffmpeg/handles.h"
#include "image/picture.h"

namespace pyloader {

// In RGB, by the frame's own matrix and range, and scaled if it has another size. It lasts until this thread's next.
const Picture& to_picture(const AVFrame& frame, int width, int height);

}  // namespace pyloader
