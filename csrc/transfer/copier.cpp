#include "transfer/copier.h"

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <system_error>
#include <utility>

#include "common/clock.h"

namespace pyloader {
namespace {

constexpr size_t kCopyPartBytes = size_t{256} << 10, kWorthSharingBytes = size_t{1} << 20;
// The slabs of a batch follow each other sooner than a sleeping thread wakes.
constexpr int64_t kStayAwakeNs = 100'000;

}  // namespace

Copier::~Copier() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void Copier::add(uint8_t* target, const uint8_t* source, size_t bytes) {
  for (size_t done = 0; done < bytes; done += kCopyPartBytes) {
    parts_.push_back({target + done, source + done, std::min(bytes - done, kCopyPartBytes)});
  }
}

void Copier::run() {
  const std::vector<Part> parts = std::exchange(parts_, {});
  size_t bytes = 0;
  for (const Part& part : parts) bytes += part.bytes;
  const auto copy = [&](size_t part) { std::memcpy(parts[part].target, parts[part].source, parts[part].bytes); };
  shared_work_.share(parts.size(), copy, [&] {
    if (bytes >= kWorthSharingBytes) wake_helpers();
  });
}

void Copier::wake_helpers() {
  std::lock_guard lock(mutex_);
  try {
    while (helpers_.size() + 1 < threads_) helpers_.emplace_back(&Copier::help, this);
  } catch (const std::system_error&) {
    threads_ = 0;  // Fewer threads make the same copies.
  }
  changed_.notify_all();
}

void Copier::help() {
  pthread_setname_np(pthread_self(), "pyloader-stage");
  for (;;) {
    shared_work_.help();
    for (const int64_t until = now_ns() + kStayAwakeNs; !shared_work_.pending() && now_ns() < until;)
      std::this_thread::yield();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stopping_ || shared_work_.pending(); });
    if (stopping_) return;
  }
}

}  // namespace pyloader
