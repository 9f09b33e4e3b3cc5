#include "ffmpeg/samples.h"

#include <soxr.h>

#include <algorithm>

namespace pyloader {
namespace {

template <class Sample>
void add_channel(const AVFrame& frame, int channel, float weight, float* target) {
  constexpr float kZero = std::is_unsigned_v<Sample> ? 128 : 0;
  if constexpr (std::is_integral_v<Sample>) weight /= uint64_t{1} << (8 * sizeof(Sample) - 1);
  const bool is_planar = av_sample_fmt_is_planar(static_cast<AVSampleFormat>(frame.format));
  const Sample* const samples = reinterpret_cast<const Sample*>(frame.extended_data[is_planar ? channel : 0]);
  const auto add = [&](size_t first, auto stride) {
    for (size_t i = 0, count = frame.nb_samples; i < count; ++i)
      target[i] += (samples[first + i * stride] - kZero) * weight;
  };
  // Constant strides let the loop use vectors.
  if (is_planar || channels_of(frame) == 1) return add(0, std::integral_constant<size_t, 1>());
  channels_of(frame) == 2 ? add(channel, std::integral_constant<size_t, 2>()) : add(channel, channels_of(frame));
}

auto adder_of(int format) {
  switch (av_get_packed_sample_fmt(static_cast<AVSampleFormat>(format))) {
    case AV_SAMPLE_FMT_U8:
      return add_channel<uint8_t>;
    case AV_SAMPLE_FMT_S16:
      return add_channel<int16_t>;
    case AV_SAMPLE_FMT_S32:
      return add_channel<int32_t>;
    case AV_SAMPLE_FMT_FLT:
      return add_channel<float>;
    case AV_SAMPLE_FMT_DBL:
      return add_channel<double>;
    default:
      throw DataError("its samples are of an unknown kind");
  }
}

// soxr copies what it is given, so blocks that stay in the processor's cache are quicker than one call.
std::vector<float> resampled_channel(std::span<const float> samples, int from, int to) {
  constexpr size_t kBlock = 8192;
  const soxr_quality_spec_t quality = soxr_quality_spec(SOXR_HQ, SOXR_HI_PREC_CLOCK);
  const soxr_runtime_spec_t one_thread = soxr_runtime_spec(1);
  soxr_error_t error = nullptr;
  const std::unique_ptr<soxr, decltype(&soxr_delete)> resampler(
      soxr_create(from, to, 1, &error, nullptr, &quality, &one_thread), soxr_delete);
  std::vector<float> made(resampled_size(samples.size(), from, to));
  for (size_t done = 0, given; done < made.size() && !error; done += given) {
    const size_t count = std::min(kBlock, samples.size());
    error = soxr_process(resampler.get(), count ? samples.data() : nullptr, count, nullptr, made.data() + done,
                         made.size() - done, &given);
    if (!count && !given) break;
    samples = samples.subspan(count);
  }
  if (error) throw DataError("its rate of " + std::to_string(from) + " Hz cannot be resampled: " + error);
  return made;
}

}  // namespace

void append_samples(const AVFrame& frame, AudioTrack::Channels& target) {
  const size_t start = target[0].size();
  for (std::vector<float>& samples : target) samples.resize(start + frame.nb_samples);
  for (int channel = 0; channel < channels_of(frame); ++channel) {
    adder_of(frame.format)(frame, channel, 1.0f * target.size() / channels_of(frame),
                           target[channel % target.size()].data() + start);
  }
}

uint64_t resampled_size(uint64_t samples, int from, int to) {
  return (static_cast<unsigned __int128>(samples) * to + from / 2) / from;
}

AudioTrack::Channels resampled(AudioTrack::Channels channels, int from, int to) {
  if (from == to || channels[0].empty()) return channels;
  for (std::vector<float>& samples : channels) samples = resampled_channel(samples, from, to);
  return channels;
}

}  // namespace pyloader
