// Copies from host to device keep to this contract:
//
// 1. At hand-over the consumer's current stream waits for the copy. The consumer's thread does not.
// 2. Memory allocated on the side stream is recorded on the consumer's stream before it can be freed.
// 3. Pinned memory is refilled only after its copy has finished (PinnedPool).
// 4. Every thread selects the target device before any other device call. There is one side stream for each device.
// 5. Pinned memory is bounded, and goes back to torch's pool when the link is destroyed.
// 6. The host's lead over the consumer's stream is bounded (Lead).
// 7. Our calls never break a graph capture (RelaxedCapture), and our threads sleep when they wait (StreamEvent).
// 8. A source outlives its copy (BorrowedBuffers), and a forked child frees nothing on the device (leak_in_children).
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "common/clock.h"
#include "transfer/host_lead.h"
#include "transfer/pinned_pool.h"
#include "transfer/prefetch_limit.h"

namespace pyloader {

// One batch's tensors on one device, whose contents may still be on their way.
class PendingCopy {
 public:
  void add(const at::Tensor& tensor);
  void arrives_at(std::shared_ptr<const StreamEvent> event) { events_.push_back(std::move(event)); }

  // Makes the tensors safe to use, and to drop, on the calling thread's current stream.
  void receive();

  // Whether Link::admit had to wait for the consumer's stream.
  bool held_back() const { return held_back_; }

  size_t bytes = 0;  // For a sender that learns a batch's size tensor by tensor.

 private:
  friend class Link;

  std::vector<at::Tensor> tensors_;
  std::vector<std::shared_ptr<const StreamEvent>> events_;
  std::shared_ptr<Lead> lead_;
  bool held_back_ = false;
};

// The limit and the timers that all threads of one loop share, whether its target is the host or a device.
struct TransferState {
  TransferState(size_t depth, size_t ahead_bytes) : limit(depth, ahead_bytes) {}

  PrefetchLimit limit;
  TimeTotal copying;    // Starting copies, and waiting for earlier ones.
  TimeTotal held_back;  // Waiting for the consumer's stream.
};

// One loop's connection to a device: the side stream that copies run on, and the pinned memory that they read.
class Link {
 public:
  Link(c10::Device device, size_t threads, std::shared_ptr<TransferState> state);

  c10::Device device() const { return stream().device(); }
  c10::Stream stream() const { return per_device_.side_stream; }
  PinnedPool& pinned() { return pinned_; }

  // Call before a batch's first allocation on the device. It sleeps if the host is too far ahead. Repeats do nothing.
  //
  // Wait for pinned memory first. A full bus delays the consumer's stream too, and that time should count as copying.
  void admit(PendingCopy& pending);

  // Starts to copy pinned bytes into a dense device tensor, from `offset` bytes on. The side stream must be current.
  static void start_copy(const uint8_t* pinned, size_t bytes, const at::Tensor& target, size_t offset = 0);

 private:
  PerDevice& per_device_;
  std::shared_ptr<TransferState> state_;
  PinnedPool pinned_;
  std::shared_ptr<Lead> lead_;
};

// Rounds up to where a tensor may start in a slab.
inline size_t slab_aligned(size_t offset) { return (offset + 255) / 256 * 256; }

}  // namespace pyloader
