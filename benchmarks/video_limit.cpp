// The limit for `video`: libavcodec alone, on packets in memory. It skips the frames that no clip needs and nothing
// refers to, and converts none. Arguments: threads, clips for each, and files. It prints clips a second.

extern "C" {
#include <libavcodec/avcodec.h>
#include <libavformat/avformat.h>
}

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>
#include <set>
#include <thread>
#include <vector>

constexpr int kFrames = 16, kStride = 4;

struct Video {
  AVCodecParameters* codec;
  std::vector<AVPacket*> packets;
  std::vector<int64_t> times;
};

Video load(const char* path) {
  AVFormatContext* format = nullptr;
  if (avformat_open_input(&format, path, nullptr, nullptr) < 0) std::exit(1);
  Video video{format->streams[0]->codecpar, {}, {}};
  for (AVPacket* packet; av_read_frame(format, packet = av_packet_alloc()) >= 0;) {
    video.packets.push_back(packet), video.times.push_back(packet->pts);
  }
  std::ranges::sort(video.times);
  return video;
}

// All videos were encoded alike, so one decoder serves.
void decode_clips(const std::vector<Video>& videos, int clips, int seed) {
  AVCodecContext* const decoder = avcodec_alloc_context3(avcodec_find_decoder(videos[0].codec->codec_id));
  avcodec_parameters_to_context(decoder, videos[0].codec);
  avcodec_open2(decoder, nullptr, nullptr);
  AVFrame* const frame = av_frame_alloc();
  for (std::mt19937 random(seed); clips--; avcodec_flush_buffers(decoder)) {
    const auto& [codec, packets, times] = videos[random() % videos.size()];
    const size_t start = random() % (times.size() - (kFrames - 1) * kStride);
    std::set<int64_t> wanted;
    for (int i = 0; i < kFrames; ++i) wanted.insert(times[start + i * kStride]);
    size_t first = 0, end = 0;
    for (size_t i = 0; i < packets.size(); ++i) {
      if (packets[i]->flags & AV_PKT_FLAG_KEY && packets[i]->pts <= times[start]) first = i;
      if (wanted.contains(packets[i]->pts)) end = i + 1;
    }
    for (size_t i = first; i <= end; ++i) {
      decoder->skip_frame = i < end && !wanted.contains(packets[i]->pts) ? AVDISCARD_NONREF : AVDISCARD_DEFAULT;
      avcodec_send_packet(decoder, i < end ? packets[i] : nullptr);
      while (avcodec_receive_frame(decoder, frame) >= 0) wanted.erase(frame->pts);
    }
    if (!wanted.empty()) std::exit(2);
  }
}

int main(int count, char** arguments) {
  av_log_set_level(AV_LOG_QUIET);
  const int threads = std::atoi(arguments[1]), clips = std::atoi(arguments[2]);
  std::vector<Video> videos;
  for (int i = 3; i < count; ++i) videos.push_back(load(arguments[i]));
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> running;
  for (int seed = 0; seed < threads; ++seed) running.emplace_back(decode_clips, std::cref(videos), clips, seed);
  for (std::thread& thread : running) thread.join();
  std::printf("%f\n",
              threads * clips / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}
