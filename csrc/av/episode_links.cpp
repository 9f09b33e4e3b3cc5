#include "av/episode_links.h"

#include <cmath>

#include "av/seekable_file.h"
#include "common/text.h"
#include "image/ppm.h"

namespace pyloader {
namespace {

struct Moment {
  int64_t number = 0, microseconds = 0;
  const Camera::Episode* episode = nullptr;  // Null if there is no such.
};

Moment moment_of(const Camera& camera, std::string_view path) {
  Moment moment;
  const size_t slash = path.find('/');
  if (parse_integer(path.substr(0, slash), moment.number) &&
      parse_integer(path.substr(slash + 1), moment.microseconds)) {
    if (const auto found = camera.episodes.find(moment.number); found != camera.episodes.end()) {
      moment.episode = &found->second;
    }
  }
  return moment;
}

size_t find_frame(std::span<const double> times, const Moment& moment, double tolerance) {
  const double time = moment.episode->start + moment.microseconds * 1e-6;
  auto found = std::ranges::lower_bound(times, time);
  if (found == times.end() || (found != times.begin() && time - found[-1] < *found - time)) --found;
  const bool is_own = *found >= moment.episode->start - tolerance && *found < moment.episode->end - tolerance;
  if (is_own && std::abs(*found - time) <= tolerance) return found - times.begin();
  throw DataError("it has no frame of episode " + std::to_string(moment.number) + " at " + std::to_string(time) +
                  " s. The nearest is at " + std::to_string(*found) + " s" + (is_own ? "" : ", outside that episode"));
}

void append_frame(const AvLibrary& library, const Camera& camera, const Moment& moment, Buffer& target) {
  const std::string& path = camera.files.at(moment.episode->file);
  const Seekable bytes(path);
  const SeekableFile file(bytes);
  try {
    const std::shared_ptr<const VideoTrack> video = library.video(file);
    if (video->width != camera.width || video->height != camera.height) {
      throw DataError("its frames of " + std::to_string(video->width) + " x " + std::to_string(video->height) +
                      " pixels are not of the size that the metadata gives");
    }
    if (video->orientation != 1) throw DataError("its header says to turn it, which a camera's video never does");
    const size_t frame = find_frame(video->times, moment, camera.tolerance), start = target.size();
    video->decode(file, {&frame, 1}, [&](size_t, const Picture& picture) {
      target.truncate(start);
      append_ppm(picture, video->width, target);
    });
  } catch (const DataError& error) {
    throw DataError(path + " cannot be read: " + error.what());
  }
}

}  // namespace

Links links_to_frames(const AvLibrary& library, Camera own) {
  const auto camera = std::make_shared<const Camera>(std::move(own));
  Links links;
  links.download = [&library, camera](const std::string& path, Buffer& target) {
    const Moment moment = moment_of(*camera, path);
    if (!moment.episode) throw DataError("its episode is not in the metadata");
    append_frame(library, *camera, moment, target);
  };
  links.name_of = [camera](const std::string& path) {
    const Moment moment = moment_of(*camera, path);
    return moment.episode ? camera->files.at(moment.episode->file) : "";
  };
  return links;
}

Links links_to_texts(std::unordered_map<std::string, std::string> texts) {
  Links links;
  links.download = [texts = std::move(texts)](const std::string& key, Buffer& target) {
    const auto found = texts.find(key);
    if (found == texts.end()) throw DataError("the metadata has no text with the index " + key);
    target.append(found->second.data(), found->second.size());
  };
  links.name_of = [](const std::string&) { return ""; };
  return links;
}

}  // namespace pyloader
