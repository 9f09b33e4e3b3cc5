#include "chunk/files_read.h"

#include <algorithm>
#include <utility>

#include "common/clock.h"

namespace pyloader {
namespace {

thread_local FilesRead* innermost = nullptr;

// Writing into a file without cutting it shows only in its times. Asking for those takes a microsecond or two, or a
// round trip on a network mount, so the whole process asks at a bounded rate.
constexpr int64_t kLocalIntervalNs = 250'000, kNetworkIntervalNs = 1'000'000'000;
constexpr int64_t kMostSavedNs = 64 * kLocalIntervalNs;
std::atomic<int64_t> next_local_look{0}, next_network_look{0};

bool may_ask_for_times(const Bytes& bytes, int64_t now) {
  const bool remote = bytes.on_network_mount();
  std::atomic<int64_t>& next = remote ? next_network_look : next_local_look;
  const int64_t due = next.load(std::memory_order_relaxed);
  if (due > now) return false;
  const int64_t interval = remote ? kNetworkIntervalNs : kLocalIntervalNs;
  next.store(std::max(due, now - kMostSavedNs) + interval, std::memory_order_relaxed);
  return true;
}

}  // namespace

FilesRead::FilesRead(bool again) : again_(again), outer_(std::exchange(innermost, this)) { claim_bus_errors(); }

FilesRead::~FilesRead() { innermost = outer_; }

FilesRead* FilesRead::current() { return innermost; }

void FilesRead::add(const Bytes& bytes) {
  if (!bytes.has_files()) return;
  if (again_) bytes.throw_if_lost();
  if (lasting_.empty()) lasting_.reserve(recent_.size());
  lasting_.push_back(&bytes);
}

void FilesRead::note_cached(const Bytes& bytes) {
  if (!bytes.has_files()) return;
  if (again_) bytes.throw_if_lost();
  if (cached_.empty() || cached_.back().get() != &bytes) cached_.push_back(bytes.shared_from_this());
}

bool FilesRead::any_changed() const {
  bool changed = false;
  if (!again_ && !lasting_.empty()) {
    const int64_t now = now_ns();
    const size_t first = (now >> 10) % lasting_.size();  // So that every file has its turn.
    for (size_t i = 0; i < lasting_.size(); ++i) {
      const Bytes& bytes = *lasting_[(first + i) % lasting_.size()];
      if (!may_ask_for_times(bytes, now)) break;
      changed |= bytes.notice_changes();
    }
  }
  for (const Bytes* bytes : lasting_) changed |= bytes->is_lost();
  for (const auto& bytes : cached_) changed |= bytes->is_lost();
  return changed;
}

}  // namespace pyloader
