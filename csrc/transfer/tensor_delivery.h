#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "common/buffer.h"
#include "common/delivery.h"
#include "transfer/device_link.h"
#include "transfer/host_pool.h"

namespace pyloader {

// Gives the engine memory to gather into: the tensors themselves for the host, and pinned memory for a device.
class TensorDelivery final : public Delivery {
 public:
  // `link` is null for the host.
  TensorDelivery(std::vector<at::ScalarType> dtypes, std::shared_ptr<HostPool> host, std::shared_ptr<Link> link,
                 std::shared_ptr<TransferState> state)
      : dtypes_(std::move(dtypes)), host_(std::move(host)), link_(std::move(link)), state_(std::move(state)) {}

  bool to_device() const override { return link_ != nullptr; }
  void enter_thread() override;
  size_t room_for(std::span<const TensorSpec> tensors, size_t other_bytes) override;
  // The result must not outlive this object.
  std::unique_ptr<BatchBuffers> open(std::span<const TensorSpec> tensors, std::unique_ptr<BatchBuffers> spent) override;
  std::unique_ptr<Stage> begin_stage(const char* name) override;

 private:
  struct Sizes {
    size_t pinned = 0, host = 0;
  };

  bool is_uploaded(const TensorSpec& spec) const { return link_ && !spec.on_host; }
  Sizes sizes_of(std::span<const TensorSpec> tensors) const;

  std::vector<at::ScalarType> dtypes_;
  std::shared_ptr<HostPool> host_;
  std::shared_ptr<Link> link_;
  std::shared_ptr<TransferState> state_;
};

// One batch's tensors. Large host tensors have pooled memory. Small ones wait in `small_`, and take() copies them out:
// so the thread that will free a tensor also allocates it, and never needs the lock of a worker's heap.
class TensorBuffers final : public BatchBuffers {
 public:
  uint8_t* data(size_t tensor) override { return slots_[tensor].data; }
  void send() override;
  void receive() override { pending_.receive(); }
  bool held_back() const override { return pending_.held_back(); }

  // Moves a tensor out: once Python has seen a tensor, dropping a reference to it takes the GIL.
  at::Tensor take(size_t tensor);

 private:
  friend class TensorDelivery;

  struct Slot {
    uint8_t* data;
    size_t bytes;
    at::ScalarType dtype;
    at::DimVector shape;
    bool is_uploaded;
    at::Tensor on_device = {};
    c10::DataPtr on_host = {};
  };

  static constexpr size_t kSmallBytes = 32 << 10;

  std::vector<Slot> slots_;
  Buffer small_;          // Never grows past kSmallBytes, and so never moves.
  Link* link_ = nullptr;  // Null if no tensor goes to a device.
  TimeTotal* copying_ = nullptr;
  std::optional<PinnedPool::Lease> lease_;
  PendingCopy pending_;
};

}  // namespace pyloader
