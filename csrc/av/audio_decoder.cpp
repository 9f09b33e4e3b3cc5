#include "av/audio_decoder.h"

#include <algorithm>
#include <cmath>

#include "av/seekable_file.h"
#include "chunk/cast.h"

namespace pyloader {
namespace {

RowDecoder::Output output_of(const AudioDecoder::Options& options) {
  const bool is_fixed = options.form.mono && options.slicing && options.slicing->keep == Slicing::Keep::kRandom;
  return {options.dtype, is_fixed ? std::optional(options.slicing->sizes) : std::nullopt};
}

}  // namespace

AudioDecoder::AudioDecoder(Options options)
    : RowDecoder({options.column}, {output_of(options)}), options_(std::move(options)) {}

size_t AudioDecoder::measure(std::span<const Value> values, uint64_t) const {
  constexpr double kMostSamples = AudioTrack::kMostSamples;  // A longer row is refused when it is decoded.
  const std::shared_ptr<const AudioTrack> audio = options_.library->audio(SeekableFile(*values[0].parts));
  const double samples =
      std::min(audio->seconds * options_.form.rate, options_.slicing ? options_.slicing->sizes[0] : kMostSamples);
  return std::min(kMostSamples, samples * (options_.form.mono ? 1 : audio->channels)) * options_.dtype.size;
}

void AudioDecoder::decode(std::span<const Value> values, uint64_t key, const Allocate& allocate) const {
  const SeekableFile file(*values[0].parts);
  std::optional<AudioTrack::Part> part;
  if (const std::optional<Slicing>& slicing = options_.slicing) {
    part = {static_cast<uint64_t>(slicing->sizes[0]), [&](uint64_t samples) {
              const Range kept = slicing->of_list({0, samples}, key, values[0].notes);
              return std::pair(kept.begin, kept.count);
            }};
  }
  const AudioTrack::Channels channels = options_.library->audio(file)->decode(file, options_.form, part);
  const int64_t count = channels[0].size();
  uint8_t* target = allocate(0, options_.form.mono ? Shape{count} : Shape{std::ssize(channels), count});
  for (const std::vector<float>& samples : channels) {
    find_cast({'f', 4}, options_.dtype)(reinterpret_cast<const uint8_t*>(samples.data()), target, count);
    target += count * options_.dtype.size;
  }
}

void DurationDecoder::decode(std::span<const Value> values, uint64_t, const Allocate& allocate) const {
  const double seconds = library_->audio(SeekableFile(*values[0].parts))->seconds;
  const int64_t length = std::llround(1e6 * std::clamp(seconds, 0.0, 1e12));
  std::memcpy(allocate(0, {}), &length, sizeof length);
}

}  // namespace pyloader
