#pragma once

#include <cstdint>
#include <exception>
#include <functional>

namespace pyloader {

// The field and the row of a batch that is being worked on, for error messages.
struct ErrorLocation {
  uint32_t field = 0, row = 0;
};

// The other threads, as the one that makes a batch sees them. This base class is a thread that works alone.
class RowSharing {
 public:
  virtual ~RowSharing() = default;

  // Whether `wait_for_room` may wait.
  virtual bool works_ahead() const { return false; }

  // The batch's size, or a part of it, is known, and leaves room for this many to be made ahead. Waits until it is
  // among them.
  virtual void wait_for_room(size_t /*batches*/) {}

  // Whether some threads have no batch of their own to make.
  virtual bool has_idle_threads() const { return false; }

  // Runs `task(part, place)` for each part, on any threads. If any fail, `place` and the error are the first one's.
  template <class Task>
  void share(size_t parts, ErrorLocation& place, Task task) {
    struct Failure {
      ErrorLocation place;
      std::exception_ptr error;
    };
    try {
      run(parts, [&](size_t part) {
        ErrorLocation own = place;
        try {
          task(part, own);
        } catch (...) {
          throw Failure{own, std::current_exception()};
        }
      });
    } catch (const Failure& failure) {
      place = failure.place;
      std::rethrow_exception(failure.error);
    }
  }

 protected:
  virtual void run(size_t parts, const std::function<void(size_t)>& task) {
    for (size_t part = 0; part < parts; ++part) task(part);
  }
};

}  // namespace pyloader
