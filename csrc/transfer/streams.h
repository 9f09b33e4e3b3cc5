#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include <memory>
#include <mutex>

#include "common/fork.h"

namespace pyloader {

// While one thread captures a CUDA graph, allocating or waiting on any other breaks that capture, unless the other
// is in the relaxed mode. This puts the calling thread in that mode for a scope.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(c10::DeviceType type);
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture();

 private:
  c10::DeviceType type_;
  int before_;
};

// Selects a device, in relaxed mode. All our device calls are in this or OnStream, as some run on the user's threads.
class OnDevice {
 public:
  explicit OnDevice(c10::Device device) : selected_(device), relaxed_(device.type()) {}

 private:
  c10::DeviceGuard selected_;
  RelaxedCapture relaxed_;
};

class OnStream {
 public:
  explicit OnStream(c10::Stream stream) : selected_(stream), relaxed_(stream.device_type()) {}

 private:
  c10::StreamGuard selected_;
  RelaxedCapture relaxed_;
};

// For a thread of our own: makes the stream and its device current, and the capture mode relaxed, for good.
void enter_thread(c10::Stream stream);

c10::Stream current_stream(c10::Device device);

// An event, recorded on a stream when this is made.
//
// torch's event calls end by selecting the thread's former device, which creates a context on it. These methods do not.
class StreamEvent {
 public:
  explicit StreamEvent(c10::Stream stream);
  StreamEvent(const StreamEvent&) = delete;
  ~StreamEvent();

  bool reached() const;
  // Sleeps until the event is reached. Returns whether it had to.
  bool wait_on_host() const;
  void wait_on_stream(c10::Stream stream) const;

 private:
  const ForkWitness fork_;
  c10::Device device_;
  void* event_ = nullptr;
};

// A thread-safe pointer to an event. Null at first.
class LatestEvent {
 public:
  std::shared_ptr<const StreamEvent> get() const {
    std::lock_guard lock(mutex_);
    return event_;
  }

  void set(std::shared_ptr<const StreamEvent> event) {
    std::lock_guard lock(mutex_);
    event_.swap(event);
  }

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const StreamEvent> event_;
};

// What all loops on one device share, for the life of the process.
struct PerDevice {
  static PerDevice& of(c10::Device device);

  // torch caches device memory by stream, so a new stream for each epoch would strand the last one's memory.
  const c10::Stream side_stream;
  // A new loop waits for these before it takes memory. Otherwise many short loops would pile up what one cannot.
  LatestEvent handed_over = {}, slabs_returned = {};
};

}  // namespace pyloader
