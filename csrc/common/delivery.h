// The allocator interface between the engine, which knows nothing of torch, and the module that makes tensors.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

namespace pyloader {

struct DType {
  char kind = 'u';   // As in numpy: 'b', 'i', 'u', 'f' or 'c'. 'x' is any other bit pattern, such as bfloat16.
  uint8_t size = 1;  // Bytes of one element in a tensor.
  uint8_t code = 0;  // Its index in the table of dtypes that Python gives to each Delivery.
};

struct TensorSpec {
  DType dtype;
  std::span<const int64_t> shape;
  size_t bytes = 0;
  bool on_host = false;  // Stays in host memory, whatever the target.
};

// The tensors of one batch. One thread fills and sends them; the consumer then receives them.
class BatchBuffers {
 public:
  virtual ~BatchBuffers() = default;
  virtual uint8_t* data(size_t tensor) = 0;
  virtual void send() = 0;
  virtual void receive() = 0;
  // Whether send() had to wait for the device to catch up with the consumer's thread.
  virtual bool held_back() const { return false; }
};

// A named range in a profiler, which ends when this is dropped.
class Stage {
 public:
  virtual ~Stage() = default;
};

// Supplies the memory that batches are gathered into. Any number of threads may open batches at once.
class Delivery {
 public:
  virtual ~Delivery() = default;
  virtual bool to_device() const = 0;
  // Each engine thread calls this once, before anything else.
  virtual void enter_thread() = 0;
  // How many batches may be made ahead, now that one has these tensors and so many other bytes. Never rises.
  virtual size_t room_for(std::span<const TensorSpec> /*tensors*/, size_t /*other_bytes*/) { return SIZE_MAX; }
  // Allocates a batch. `spent` is null, or an earlier host batch whose tensors were all taken, to be reused.
  virtual std::unique_ptr<BatchBuffers> open(std::span<const TensorSpec> tensors,
                                             std::unique_ptr<BatchBuffers> spent) = 0;
  // Null unless a profiler is watching this thread. `name` is a literal.
  virtual std::unique_ptr<Stage> begin_stage(const char* /*name*/) { return nullptr; }
};

}  // namespace pyloader
