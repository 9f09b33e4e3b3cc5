#include "ffmpeg/library.h"

#include <pthread.h>

#include <list>
#include <unordered_map>

#include "ffmpeg/audio.h"
#include "ffmpeg/video.h"

namespace pyloader {
namespace {

constexpr size_t kKeptIndexBytes = 512 << 20, kBytesBesideIndex = 1024;

// Two threads may index one file at the same time. Either's index will do.
template <class Track>
class Indexes {
 public:
  static std::shared_ptr<const Track> of(const MediaFile& file) {
    const uint64_t key = file.fingerprint();
    std::shared_ptr<const Track> track = all_->find(key);
    if (!track) all_->keep(key, track = std::make_shared<Track>(file));
    return track;
  }

  // A forked child abandons its parent's, whose locks may be taken.
  static void renew() { all_ = new Indexes; }

 private:
  using Uses = std::list<std::pair<uint64_t, std::shared_ptr<const Track>>>;

  std::shared_ptr<const Track> find(uint64_t key) {
    std::lock_guard lock(mutex_);
    const auto found = by_key_.find(key);
    if (found == by_key_.end()) return nullptr;
    uses_.splice(uses_.end(), uses_, found->second);
    return found->second->second;
  }

  void keep(uint64_t key, const std::shared_ptr<const Track>& track) {
    std::lock_guard lock(mutex_);
    if (by_key_.contains(key)) return;
    by_key_[key] = uses_.emplace(uses_.end(), key, track);
    for (bytes_ += track->memory() + kBytesBesideIndex; bytes_ > kKeptIndexBytes; uses_.pop_front()) {
      bytes_ -= uses_.front().second->memory() + kBytesBesideIndex;
      by_key_.erase(uses_.front().first);
    }
  }

  static inline Indexes* all_ = nullptr;

  std::mutex mutex_;
  Uses uses_;  // The latest comes last.
  std::unordered_map<uint64_t, typename Uses::iterator> by_key_;
  size_t bytes_ = 0;
};

class Ffmpeg final : public AvLibrary {
 public:
  Ffmpeg() {
    const auto renew = [] { Indexes<IndexedVideo>::renew(), Indexes<IndexedAudio>::renew(); };
    renew();
    pthread_atfork(nullptr, nullptr, renew);
    // Its messages name no file, and many are about sound ones. A level that another library has set stays.
    if (av_log_get_level() == AV_LOG_INFO) av_log_set_level(AV_LOG_QUIET);
  }

  std::shared_ptr<const VideoTrack> video(const MediaFile& file) const override {
    return Indexes<IndexedVideo>::of(file);
  }
  std::shared_ptr<const AudioTrack> audio(const MediaFile& file) const override {
    return Indexes<IndexedAudio>::of(file);
  }
};

}  // namespace

const AvLibrary& ffmpeg_library() {
  static const AvLibrary& library = *new Ffmpeg;
  return library;
}

const char* ffmpeg_version() { return av_version_info(); }

}  // namespace pyloader
