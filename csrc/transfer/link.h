// The way from host to device, under this contract:
//
// 1. At hand-over the consumer's current stream waits for the copy. The consumer's thread does not.
// 2. Memory allocated on the side stream is recorded on the consumer's stream before it can be freed.
// 3. Pinned memory is refilled only after its copy has finished (PinnedPool).
// 4. Every thread selects the target device before any other device call. There is one side stream for each device.
// 5. Pinned memory is bounded, and goes back to torch's pool, after its copies, when the link is destroyed.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "common/clock.h"
#include "transfer/pinned_pool.h"

namespace pyloader {

// Tensors on one device whose contents may still be on their way.
struct Shipment {
  std::vector<at::Tensor> tensors;
  std::vector<std::shared_ptr<const Mark>> marks;

  // Makes the tensors safe to use, and to drop, on the calling thread's current stream.
  void receive();
};

// One loop's side stream and pinned memory.
class Link {
 public:
  Link(c10::Device device, size_t threads, std::shared_ptr<TimeTotal> copying)
      : stream_(side_stream(device)), pinned_(stream_, threads + 2), copying_(std::move(copying)) {}

  c10::Device device() const { return stream_.device(); }
  c10::Stream stream() const { return stream_; }
  PinnedPool& pinned() { return pinned_; }
  // Time spent starting copies, and waiting for earlier ones to free a slab.
  TimeTotal& copying() { return *copying_; }

  void enter_thread() const { select_device(device()); }

  // Starts to copy pinned bytes into a dense device tensor, from `offset` bytes on. The side stream must be current.
  static void start_copy(const uint8_t* pinned, size_t bytes, const at::Tensor& target, size_t offset = 0);

 private:
  c10::Stream stream_;
  PinnedPool pinned_;
  std::shared_ptr<TimeTotal> copying_;
};

// Where each tensor starts in a slab.
inline size_t slab_aligned(size_t offset) { return (offset + 255) / 256 * 256; }

}  // namespace pyloader
