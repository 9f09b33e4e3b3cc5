#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include "transfer/streams.h"

namespace pyloader {

// Bounds how far the host runs ahead of the consumer's stream.
//
// A batch that the user has dropped keeps its memory until that stream has done the work queued on it. A loop that
// never waits for the device would pile up such batches, so the thread that is about to allocate another one waits
// instead.
class Lead {
 public:
  explicit Lead(PerDevice& per_device) : per_device_(per_device), earlier_(per_device.handed_over.get()) {}

  // Counts a new batch, and waits until at most `most` are on the device, with it. Returns whether it had to wait.
  // It waits for the device alone, never for the consumer's thread.
  bool add(size_t most);

  // Call when the consumer takes a batch. All its work on the earlier batches has been queued on its stream by then.
  void hand_over(c10::Stream consumer);

 private:
  PerDevice& per_device_;

  std::mutex add_mutex_;  // Held while waiting, so that each batch that the device passes lets one thread go on.
  std::shared_ptr<const StreamEvent> earlier_;  // The last hand-over before this loop, until its first batch is added.

  std::mutex mutex_;                                       // Guards the two below.
  size_t waiting_ = 0;                                     // Batches added and not yet handed over.
  std::deque<std::shared_ptr<const StreamEvent>> in_use_;  // The hand-overs of batches that may still be in use.
};

}  // namespace pyloader
