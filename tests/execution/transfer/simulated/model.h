// The state of the simulated runtime: streams whose work runs as late as it can, and the races between them.
#pragma once

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>

namespace simulated {

using Clock = std::chrono::steady_clock;
inline constexpr int kMostDevices = 2;

struct Stream;

// A place in the work of all streams.
struct Point {
  std::map<Stream*, uint64_t> progress;  // For each stream, how many of its operations come before.
  Clock::time_point due;                 // When the stalls before it are over.
  Clock::time_point touched;
};

struct Range {
  const char* begin = nullptr;
  size_t size = 0;
  bool overlaps(const Range& other) const {
    return size && other.size && begin < other.begin + other.size && other.begin < begin + size;
  }
};

struct Operation {
  uint64_t number;
  Point after;
  Range reads, writes;
  std::function<void()> run;
};

struct Stream {
  Point end;
  std::deque<Operation> pending;
};

struct State {
  std::mutex mutex;
  Stream default_streams[kMostDevices];
  std::map<Stream*, int> device_of_stream;
  std::map<std::string, long> counters;
};

inline State& state = *new State;  // Never destroyed: torch calls in during exit.
inline thread_local int current_device = 0;
inline thread_local cudaError_t last_error = cudaSuccess;
inline thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
inline std::atomic<int> lag_ms = 5;  // How long a query sees work as unfinished.
inline std::atomic<bool> capturing = false;
inline std::atomic<pid_t> owner = 0;  // The process that started the runtime.

// A forked child is refused everything. It takes no lock, since one may have been held at the fork.
inline cudaError_t start() {
  pid_t first = 0;
  return owner.compare_exchange_strong(first, getpid()) || first == getpid()
             ? cudaSuccess
             : (last_error = cudaErrorInitializationError);
}

enum class Kind {
  kPlain,
  kUnsafe,  // Allocates or waits. While a graph is captured, only a thread that has left the global mode may.
};

using Lock = std::unique_lock<std::mutex>;

// Runs the body of a call under the lock, unless the driver would refuse it.
template <class Body>
cudaError_t call(Kind kind, Body body) {
  if (const cudaError_t error = start()) return error;
  Lock lock(state.mutex);
  if (kind == Kind::kUnsafe && capturing && capture_mode == cudaStreamCaptureModeGlobal) {
    state.counters["capture_breaks"]++;
    return last_error = cudaErrorStreamCaptureUnsupported;
  }
  return body(lock);
}

// The same for a call that cannot fail otherwise, and creates a context on the current device.
template <class Body>
cudaError_t call_in_context(Kind kind, Body body) {
  return call(kind, [&](Lock& lock) {
    state.counters["context_" + std::to_string(current_device)] = 1;
    body(lock);
    return cudaSuccess;
  });
}

inline void report(const char* kind, const char* message) {
  if (state.counters[kind]++ == 0) std::fprintf(stderr, "simcuda: %s\n", message);
}

inline Stream* stream_of(cudaStream_t handle) {
  auto* stream = !handle || handle == cudaStreamLegacy ? &state.default_streams[current_device]
                                                       : reinterpret_cast<Stream*>(handle);
  state.device_of_stream.emplace(stream, current_device);
  return stream;
}

inline bool lacks(const Stream* stream, uint64_t count) {
  return !stream->pending.empty() && stream->pending.front().number <= count;
}

inline bool is_finished(const Point& point) {
  return Clock::now() >= point.due &&
         std::ranges::none_of(point.progress, [](const auto& entry) { return lacks(entry.first, entry.second); });
}

// Work runs only when the host learns that it has finished.
inline void finish(const Point& point) {
  for (auto [stream, count] : point.progress) {
    while (lacks(stream, count)) {
      const Operation operation = std::move(stream->pending.front());
      stream->pending.pop_front();
      finish(operation.after);
      operation.run();
    }
  }
}

inline cudaError_t poll(const Point& point) {
  if (Clock::now() >= std::max(point.due, point.touched + std::chrono::milliseconds(lag_ms))) finish(point);
  return is_finished(point) ? cudaSuccess : cudaErrorNotReady;
}

inline void wait_for(Point point, Lock& lock, bool sleeping = false) {
  if (gettid() == getpid()) {
    state.counters["main_thread_waits"]++;
  } else if (!sleeping) {
    state.counters["spinning_waits"]++;
  }
  lock.unlock();
  std::this_thread::sleep_until(point.due);
  lock.lock();
  finish(point);
}

inline void order_after(Point& later, const Point& earlier) {
  for (auto [stream, count] : earlier.progress) later.progress[stream] = std::max(later.progress[stream], count);
  later.due = std::max(later.due, earlier.due);
}

inline Point end_of_device() {
  Point end;
  for (auto [stream, device] : state.device_of_stream) {
    if (device == current_device) order_after(end, stream->end);
  }
  return end;
}

inline void enqueue(Stream* stream, Range reads, Range writes, std::function<void()> run) {
  for (auto [other, device] : state.device_of_stream) {
    if (other->pending.empty()) continue;
    const uint64_t ordered = stream->end.progress[other];
    for (const Operation& earlier : other->pending) {
      if (earlier.number <= ordered) continue;
      if (reads.overlaps(earlier.writes))
        report("read_before_write", "a stream reads memory that another may not have written yet");
      if (writes.overlaps(earlier.reads) || writes.overlaps(earlier.writes))
        report("overwrite", "a stream overwrites memory that another may still be using");
    }
  }
  Point after = stream->end;
  stream->pending.push_back({++stream->end.progress[stream], std::move(after), reads, writes, std::move(run)});
  stream->end.touched = Clock::now();
}

}  // namespace simulated
