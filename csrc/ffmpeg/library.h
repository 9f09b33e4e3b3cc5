#pragma once

#include "common/av_library.h"

namespace pyloader {

// It lasts as long as the process, and keeps the indexes that were used last.
const AvLibrary& ffmpeg_library();
const char* ffmpeg_version();

}  // namespace pyloader
