#pragma once

#include <pthread.h>

#include <atomic>

namespace pyloader {

inline constexpr const char* kForkedLoop = "a loop cannot go on in a forked child: start a new one there";

// Tells an object that it was inherited through fork(). Its threads are then gone and its locks may be held for ever,
// so it must touch neither.
class ForkWitness {
 public:
  bool inherited() const { return born_ != generation().load(std::memory_order_relaxed); }

 private:
  static std::atomic<unsigned>& generation() {
    static std::atomic<unsigned> count{0};
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++count; });
    return count;
  }

  unsigned born_ = generation().load(std::memory_order_relaxed);
};

}  // namespace pyloader
