#include "ffmpeg/audio.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ffmpeg/demuxer.h"
#include "ffmpeg/samples.h"

namespace pyloader {
namespace {

constexpr int kMostRatio = 1000;
constexpr uint64_t kWavPacketBytes = 64 << 10, kLongestVorbisPacket = 4096;
constexpr uint64_t kFilterReach = 1024;  // In samples of the lower rate. soxr's filters are shorter.
constexpr double kLostSeconds = 0.1;     // Encoders' delays and padding explain less than this.

bool is_pcm(AVCodecID id) { return id >= AV_CODEC_ID_PCM_S16LE && id < AV_CODEC_ID_ADPCM_IMA_QT; }

// The seconds that the packet has the decoder drop from the start and from the end.
double trimmed(const AVPacket& packet, int rate) {
  size_t size = 0;
  const uint8_t* const counts = av_packet_get_side_data(&packet, AV_PKT_DATA_SKIP_SAMPLES, &size);
  return size < 8 ? 0 : (1.0 * load_unaligned<uint32_t>(counts) + load_unaligned<uint32_t>(counts + 4)) / rate;
}

void keep(AudioTrack::Channels& channels, uint64_t first, uint64_t count) {
  for (std::vector<float>& samples : channels) {
    samples.resize(first + count);
    samples.erase(samples.begin(), samples.begin() + first);
  }
}

}  // namespace

IndexedAudio::IndexedAudio(const MediaFile& file) {
  Demuxer demuxer(file, AVMEDIA_TYPE_AUDIO);
  parameters_ = demuxer.parameters();
  const AVStream& stream = demuxer.stream();
  const AVCodecID id = parameters_->codec_id;
  const uint64_t sample_bytes = av_get_exact_bits_per_sample(id) / 8 * std::max(0, channels_of(*parameters_));
  std::vector<uint64_t> starts{0};
  std::vector<size_t> marked;
  bool has_durations = true, starts_at_zero = false;
  if (is_pcm(id) && sample_bytes && demuxer.container.wav_data) {
    const auto [offset, size] = *demuxer.container.wav_data;
    const uint64_t samples = size / sample_bytes, each = kWavPacketBytes / sample_bytes + 1;
    for (uint64_t done = 0; done < samples; done += each) {
      packets_.add(offset + done * sample_bytes, std::min(each, samples - done) * sample_bytes);
      starts.push_back(std::min(done + each, samples));
    }
  } else {
    while (const AVPacket* packet = demuxer.next()) {
      const bool is_marked = packet->side_data_elems || packet->flags & AV_PKT_FLAG_DISCARD;
      if (!packets_.count()) starts_at_zero = packet->pts == 0;
      if (is_marked) marked.push_back(packets_.count());
      is_chained_ |= id == AV_CODEC_ID_VORBIS &&
                     (packet->data[0] & 1 || av_packet_get_side_data(packet, AV_PKT_DATA_NEW_EXTRADATA, nullptr));
      packets_.add(file, *packet, is_marked);
      has_durations &= packet->duration > 0;
      // FFmpeg stretches the last packet of Vorbis over any pages that it has lost.
      const int64_t longest = id == AV_CODEC_ID_VORBIS ? kLongestVorbisPacket : INT32_MAX;
      starts.push_back(starts.back() + std::clamp<int64_t>(packet->duration, 0, longest));
    }
  }
  // Only a frame says for certain what the rate and the channels are.
  Decoder decoder(*parameters_);
  for (size_t packet = 0; !rate_ && packet < packets_.count(); ++packet) {
    const auto note = [&](const AVFrame& frame) { rate_ = frame.sample_rate, channels = channels_of(frame); };
    check(decoder.send(packets_.read(file, packet).get(), note), "its sound cannot be decoded");
  }
  if (rate_ <= 0 || channels <= 0) throw DataError("its sound has no samples");

  const double unit = av_q2d(stream.time_base);
  seconds = starts.back() * unit;
  // These demuxers pass over what is damaged or missing. Only the length in the header shows that.
  const double allowed = demuxer.is("flac") ? 0 : demuxer.is("mp3") || demuxer.is("ogg") ? kLostSeconds : HUGE_VAL;
  if (has_durations && stream.duration > 0 && stream.duration * unit - seconds > allowed) {
    throw DataError("it has " + std::to_string(seconds) + " s of the " + std::to_string(stream.duration * unit) +
                    " s that its header gives. It is cut short or damaged; or it was trimmed without encoding, and "
                    "must be encoded again");
  }
  for (const size_t packet : marked) seconds -= trimmed(*packets_.read(file, packet), rate_);
  const bool counts_samples = stream.time_base.den == int64_t{rate_} * stream.time_base.num;
  // FFmpeg misplaces the end of Vorbis that fits in one page, whose first packet it puts at 0. The page's position is
  // right.
  if (id == AV_CODEC_ID_VORBIS && demuxer.is("ogg") && !is_chained_ && starts_at_zero && counts_samples &&
      stream.duration > 0 && starts.back() <= stream.duration + 2 * kLongestVorbisPacket) {
    end_ = stream.duration;
    seconds = 1.0 * *end_ / rate_;
  }
  if (has_durations && counts_samples && marked.empty() && (demuxer.is("flac") || (demuxer.is("wav") && is_pcm(id)))) {
    starts_ = std::move(starts);
  }
  if (!has_durations || seconds <= 0) seconds = 1.0 * this->starts(file).back() / rate_;
}

void IndexedAudio::decode_packets(const MediaFile& file, size_t lead, size_t first, size_t end,
                                  const TakeFrame& take) const {
  Decoder decoder(*parameters_);
  for (size_t packet = lead; packet < end; ++packet) {
    const Packet own = packets_.read(file, packet);
    if (end_ && packet + 1 == packets_.count()) av_packet_free_side_data(own.get());
    const int status = decoder.send(own.get(), [&](const AVFrame& frame) {
      if (frame.sample_rate != rate_ || channels_of(frame) != channels) {
        throw DataError("its rate or its number of channels changes midway");
      }
      if (packet >= first) take(packet, frame);
    });
    // mp3 files that were joined have their tags among the frames, and many end in half a frame.
    const std::string_view content(reinterpret_cast<const char*>(own->data), own->size);
    const bool is_no_frame = content.starts_with("ID3") || content.starts_with("TAG") || packet + 1 == packets_.count();
    if (parameters_->codec_id != AV_CODEC_ID_MP3 || !is_no_frame) check(status, "its sound is damaged or cut short");
  }
}

// From where a decoder gives this packet's samples as a straight decode does. The noise in AAC and Opus depends on all
// that came before.
size_t IndexedAudio::lead_of(size_t packet) const {
  const AVCodecID id = parameters_->codec_id;
  if (is_pcm(id) || id == AV_CODEC_ID_FLAC || id == AV_CODEC_ID_ALAC) return packet;
  if ((id != AV_CODEC_ID_MP3 && id != AV_CODEC_ID_VORBIS) || is_chained_) return 0;
  // Frames overlap. Those of an mp3 also keep up to 511 bytes in their predecessors, beside headers of up to 38.
  packet -= std::min<size_t>(packet, 3);
  for (int64_t bytes = 0; id == AV_CODEC_ID_MP3 && packet > 0 && bytes < 511;) {
    bytes += std::max<int64_t>(1, int64_t{packets_.size(--packet)} - 38);
  }
  return packet < 8 ? 0 : packet;  // The first packets say how much of the start is dropped.
}

// A lossy codec's durations do not give these exactly, so its file is decoded once.
const std::vector<uint64_t>& IndexedAudio::starts(const MediaFile& file) const {
  std::lock_guard lock(mutex_);
  if (!starts_.empty()) return starts_;
  std::vector<uint64_t> counts(packets_.count() + 1);
  decode_packets(file, 0, 0, packets_.count(),
                 [&](size_t packet, const AVFrame& frame) { counts[packet + 1] += frame.nb_samples; });
  std::partial_sum(counts.begin(), counts.end(), counts.begin());
  for (uint64_t& count : counts) count = std::min(count, end_.value_or(count));
  return starts_ = std::move(counts);
}

void IndexedAudio::check_length(double length, Form form) const {
  const double most = kMostSamples / std::max(rate_, form.rate) / (form.mono ? 1 : channels);
  if (length <= most) return;
  throw DataError("its sound of " + std::to_string(std::llround(length)) + " s is past the limit of " +
                  std::to_string(std::llround(most)) + " s at its rate. Take a part, with RandomPatch or Truncate");
}

AudioTrack::Channels IndexedAudio::read_all(const MediaFile& file, Form form) const {
  check_length(seconds, form);
  Channels all(form.mono ? 1 : channels);
  for (std::vector<float>& samples : all) samples.reserve(seconds * rate_ + 4096);
  decode_packets(file, 0, 0, packets_.count(), [&](size_t, const AVFrame& frame) {
    check_length(1.0 * (all[0].size() + frame.nb_samples) / rate_, form);
    append_samples(frame, all);
  });
  if (end_ && all[0].size() > *end_) keep(all, 0, *end_);
  return all;
}

AudioTrack::Channels IndexedAudio::read(const MediaFile& file, bool mono, uint64_t begin, uint64_t end) const {
  const std::vector<uint64_t>& starts = this->starts(file);
  const size_t first = std::ranges::upper_bound(starts, begin) - starts.begin() - 1;
  const size_t last = std::ranges::lower_bound(starts, end) - starts.begin();
  Channels found(mono ? 1 : channels);
  const uint64_t expected = starts[last] - starts[first];
  decode_packets(file, lead_of(first), first, last, [&](size_t, const AVFrame& frame) {
    if (found[0].size() <= expected) append_samples(frame, found);
  });
  if (starts[last] == end_ && found[0].size() > expected) keep(found, 0, expected);
  if (found[0].size() != expected) throw DataError("its sound is damaged: its packets do not have their lengths");
  keep(found, begin - starts[first], end - begin);
  return found;
}

AudioTrack::Channels IndexedAudio::decode(const MediaFile& file, Form form, const std::optional<Part>& part) const {
  if (std::max(rate_, form.rate) / std::min(rate_, form.rate) > kMostRatio) {
    throw DataError("its rate of " + std::to_string(rate_) + " Hz differs from the one that is wanted more than " +
                    std::to_string(kMostRatio) + "-fold");
  }
  if (!part || seconds * form.rate < 2.0 * part->most) {
    Channels whole = resampled(read_all(file, form), rate_, form.rate);
    if (part) std::apply([&](auto... range) { keep(whole, range...); }, part->choose(whole[0].size()));
    return whole;
  }
  const uint64_t stored = starts(file).back();
  const auto [first, count] = part->choose(resampled_size(stored, rate_, form.rate));
  // The resampler must start where a sample of each rate coincide, and see what lies around the part.
  const uint64_t common = std::gcd(rate_, form.rate), from = rate_ / common, to = form.rate / common;
  const uint64_t reach = from == to ? 0 : kFilterReach * std::max(from, to) / from;
  const uint64_t first_period = (first - std::min(first, reach)) / to, end_period = (first + count + reach) / to + 1;
  check_length(1.0 * (end_period - first_period) / common, form);
  Channels found =
      resampled(read(file, form.mono, first_period * from, std::min(stored, end_period * from)), rate_, form.rate);
  keep(found, first - first_period * to, count);
  return found;
}

}  // namespace pyloader
