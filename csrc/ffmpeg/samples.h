// Sound as floats: mixing down and resampling.
#pragma once

#include "common/av_library.h"
#include "ffmpeg/handles.h"

namespace pyloader {

// If `target` has one channel, it gets the mean of the frame's.
void append_samples(const AVFrame& frame, AudioTrack::Channels& target);

uint64_t resampled_size(uint64_t samples, int from, int to);
AudioTrack::Channels resampled(AudioTrack::Channels channels, int from, int to);

}  // namespace pyloader
