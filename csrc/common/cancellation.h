#pragma once

#include <atomic>
#include <chrono>
#include <utility>

namespace pyloader {

// Thrown when nobody wants the batch any more.
struct Cancelled {};

inline constexpr std::chrono::milliseconds kCancelCheck(50);  // How often a long wait looks.

// While it lasts, reads on this thread that must wait for storage end once the flag is set.
class Cancellation {
 public:
  explicit Cancellation(const std::atomic<bool>* flag) : outer_(std::exchange(flag_, flag)) {}
  Cancellation(const Cancellation&) = delete;
  ~Cancellation() { flag_ = outer_; }

  static const std::atomic<bool>* flag() { return flag_; }

 private:
  static inline thread_local const std::atomic<bool>* flag_ = nullptr;
  const std::atomic<bool>* const outer_;
};

}  // namespace pyloader
