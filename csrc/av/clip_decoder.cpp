#include "av/clip_decoder.h"

#include <algorithm>
#include <cmath>

#include "av/seekable_file.h"
#include "common/shape.h"
#include "image/image_decoder.h"
#include "order/hash.h"

namespace pyloader {
namespace {

constexpr double kRounding = 1e-3;
constexpr uint64_t kMostClipBytes = uint64_t{2} << 30;

std::vector<RowDecoder::Output> outputs_of(const ClipDecoder::Options& options) {
  std::vector<RowDecoder::Output> outputs;
  int64_t rectangles = 0;
  for (const Steps& steps : options.views) {
    RowDecoder::Output& output = outputs.emplace_back(options.dtype);
    if (const std::optional<Size> size = size_after(steps, std::nullopt)) {
      output.shape = {options.clip.frames, channels_after(steps, 3), size->second, size->first};
    }
    rectangles += count_rectangles(steps);
  }
  if (rectangles) outputs.push_back({options.rectangle_dtype, RowDecoder::Shape{rectangles, kRectangleNumbers}});
  return outputs;
}

// The frame that is being shown at this time. Containers round times to a millisecond.
size_t frame_at(std::span<const double> times, double time) {
  return std::max<size_t>(1, std::ranges::upper_bound(times, time + kRounding) - times.begin()) - 1;
}

}  // namespace

std::vector<size_t> Clip::choose(std::span<const double> times, uint64_t key) const {
  const int64_t last = times.size() - 1, steps = frames - 1;
  const int64_t last_start =
      fps ? frame_at(times, times[last] - steps / fps) : std::max<int64_t>(0, last - steps * stride);
  const int64_t start = static_cast<unsigned __int128>(derive(key, label)) * (last_start + 1) >> 64;
  std::vector<size_t> chosen(frames);
  for (int64_t i = 0; i < frames; ++i) {
    chosen[i] = fps      ? frame_at(times, times[start] + i / fps)
                : stride ? std::min(last, start + i * stride)
                         : std::llrint(steps ? 1.0 * i * last / steps : last / 2.0);
  }
  return chosen;
}

ClipDecoder::ClipDecoder(Options options)
    : RowDecoder({options.column}, outputs_of(options)), options_(std::move(options)) {}

RowDecoder::Shape ClipDecoder::draw_view(size_t view, const VideoTrack& video, uint64_t key, Drawn& drawn) const {
  const Size size =
      is_transposed(video.orientation) ? Size(video.height, video.width) : Size(video.width, video.height);
  draw(options_.views[view], size, key, DecodeOptions().max_pixels, drawn);
  const Shape shape{options_.clip.frames, channels_after(options_.views[view], 3), drawn.size.second, drawn.size.first};
  if (product(shape) > kMostClipBytes) {
    throw StepError("its clip of " + shape_text(shape) + " is past the limit of 2 GiB. Add a Resize or a crop");
  }
  return shape;
}

bool ClipDecoder::needs_measuring() const {
  return !std::ranges::all_of(outputs, [](const Output& output) { return output.shape.has_value(); });
}

size_t ClipDecoder::measure(std::span<const Value> values, uint64_t key) const {
  const std::shared_ptr<const VideoTrack> video = options_.library->video(SeekableFile(*values[0].parts));
  size_t bytes = 0;
  Drawn drawn;
  for (size_t view = 0; view < options_.views.size(); ++view) bytes += product(draw_view(view, *video, key, drawn));
  return bytes;
}

void ClipDecoder::decode(std::span<const Value> values, uint64_t key, const Allocate& allocate) const {
  const SeekableFile file(*values[0].parts);
  const std::shared_ptr<const VideoTrack> video = options_.library->video(file);
  if (const std::string& sharers = options_.clip.sharers; !sharers.empty() && values[0].notes) {
    const int64_t own = video->times.size(), first = values[0].notes->first(options_.clip.label, sharers, {&own, 1})[0];
    if (own != first) {
      throw StepError("the clips of " + sharers + " are to lie at one place, but their videos have " +
                      std::to_string(first) + " and " + std::to_string(own) +
                      " frames. If they need not line up, wrap one field's transforms in Independent");
    }
  }
  const size_t count = options_.views.size();
  std::vector<Drawn> views(count);
  std::vector<Planes> firsts;
  std::vector<Patch> rectangles;
  for (size_t view = 0; view < count; ++view) {
    Drawn& drawn = views[view];
    const Shape shape = draw_view(view, *video, key, drawn);
    firsts.push_back({allocate(view, shape), drawn.size.first, drawn.size.second, static_cast<int>(shape[1])});
    unturn(std::get<Window>(drawn.edits[0]), video->orientation, video->width, video->height);
    rectangles.insert(rectangles.end(), drawn.rectangles.begin(), drawn.rectangles.end());
  }
  if (count < outputs.size()) write_rectangles(rectangles, allocate(count, *outputs[count].shape));
  video->decode(file, options_.clip.choose(video->times, key), [&](size_t place, const Picture& picture) {
    for (size_t view = 0; view < count; ++view) {
      Planes target = firsts[view];
      target.data += place * target.bytes();
      render({&picture, is_transposed(video->orientation), {.channels = 3}}, views[view].edits, target, false);
    }
  });
}

}  // namespace pyloader
