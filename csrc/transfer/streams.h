#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <memory>

#include "common/fork.h"

namespace pyloader {

// Makes `device` the calling thread's current one, for good.
void select_device(c10::Device device);

// Ours, one for each device and for the life of the process. torch caches device memory by stream, so a new stream for
// each epoch would strand the last one's memory.
c10::Stream side_stream(c10::Device device);

c10::Stream current_stream(c10::Device device);

// The point that a stream had reached when this was made.
//
// torch's event calls end by selecting the thread's former device, which creates a context on it. These methods do not.
class Mark {
 public:
  explicit Mark(c10::Stream stream);
  ~Mark();

  bool reached() const;
  void wait_on_host() const;
  void hold_back(c10::Stream stream) const;

 private:
  const ForkWitness fork_;
  c10::Device device_;
  std::unique_ptr<c10::Event> event_;
};

}  // namespace pyloader
