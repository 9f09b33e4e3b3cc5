#include "image/render.h"

#include <algorithm>

#include "image/resample.h"

namespace pyloader {
namespace {

bool works_in_place(const Edit& edit) {
  return std::holds_alternative<Tone>(edit) || std::holds_alternative<Patch>(edit);
}

// The edit that moves pixels last writes straight into the target, and those after it work there.
class Renderer {
 public:
  Renderer(const Pixels& source, std::span<const Edit> edits, const Planes& target, bool channels_last)
      : picture_(source.picture),
        transposed_(source.transposed),
        current_(source.planes),
        edits_(edits),
        target_(target),
        channels_last_(channels_last && target.channels > 1) {}
  ~Renderer() { drop_if_huge(sheets_[0], sheets_[1], joined_.bytes); }

  void run() {
    while (!edits_.empty()) std::visit(*this, take());
    if (current_.data != target_.data) join(current_, target_.data, target_.channels);
  }

  void operator()(const Window& window) {
    if (!picture_ && !window.resamples()) {
      const bool whole = window.x.size == current_.width && window.y.size == current_.height;
      if (whole && !window.x.flipped && !window.y.flipped && !edits_.empty() && !works_in_place(edits_[0])) return;
      const Planes source = current_;
      return place(source, {}, window, next({window.x.size, window.y.size}));
    }
    if (!picture_) {
      joined_.resize(current_.width, current_.height, current_.channels == 1 ? 1 : 4);
      join(current_, joined_.row(0), joined_.pixel_bytes);
    }
    const Size size = transposed_ ? Size(window.y.size, window.x.size) : Size(window.x.size, window.y.size);
    const ptrdiff_t width = size.first, channels = current_.channels;
    Canvas canvas = channels_last_ && edits_.empty()
                        ? Canvas{(current_ = target_).data, current_.channels, channels, width * channels, 1}
                        : Canvas{next(size).data, current_.channels, 1, width, width * size.second};
    if (std::exchange(transposed_, false)) std::swap(canvas.x_stride, canvas.y_stride);
    resample(picture_ ? *std::exchange(picture_, nullptr) : joined_, window, canvas);
  }

  void operator()(const Border& border) {
    const Planes source = current_;
    Window window(source.width + border.left + border.right, source.height + border.top + border.bottom);
    if (const Window* crop = edits_.empty() ? nullptr : std::get_if<Window>(&edits_[0]); crop && !crop->resamples()) {
      window = std::get<Window>(take());
    }
    place(source, border, window, next({window.x.size, window.y.size}));
  }

  void operator()(const Warp& edit) {
    const Planes source = current_;
    warp(source, edit, next(edit.size));
  }
  void operator()(const Blur& edit) {
    const Planes source = current_;
    blur(source, edit, next({source.width, source.height}));
  }
  void operator()(const Sharpen& edit) {
    const Planes source = current_;
    sharpen(source, edit.factor, next({source.width, source.height}));
  }
  void operator()(OneChannel) {
    const Planes source = current_;
    current_.channels = 1;
    to_one_channel(source, next({source.width, source.height}));
  }
  void operator()(const Tone& tone) { adjust(tone, current_); }
  void operator()(const Patch& patch) { erase(patch, current_); }

 private:
  const Edit& take() { return std::exchange(edits_, edits_.subspan(1))[0]; }

  // Where the edit at hand writes.
  const Planes& next(Size size) {
    if (!channels_last_ && std::ranges::all_of(edits_, works_in_place)) return current_ = target_;
    return current_ = planes_in(sheets_[turn_ ^= 1], size, current_.channels);
  }

  static inline thread_local Buffer sheets_[2];
  static inline thread_local Picture joined_;

  const Picture* picture_;
  bool transposed_;
  Planes current_;
  std::span<const Edit> edits_;
  const Planes target_;
  const bool channels_last_;
  int turn_ = 0;
};

}  // namespace

void render(const Pixels& source, std::span<const Edit> edits, const Planes& target, bool channels_last) {
  Renderer(source, edits, target, channels_last).run();
}

}  // namespace pyloader
