#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace pyloader {

inline int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A total of time that any thread may add to.
class TimeTotal {
 public:
  void add(int64_t nanoseconds) { total_.fetch_add(nanoseconds, std::memory_order_relaxed); }
  double seconds() const { return static_cast<double>(total_.load(std::memory_order_relaxed)) * 1e-9; }

 private:
  std::atomic<int64_t> total_{0};
};

// Adds its own lifetime to a total.
class Timed {
 public:
  explicit Timed(TimeTotal& total) : total_(total) {}
  ~Timed() { total_.add(now_ns() - start_); }

 private:
  TimeTotal& total_;
  int64_t start_ = now_ns();
};

}  // namespace pyloader
