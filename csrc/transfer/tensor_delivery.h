#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "common/buffer.h"
#include "common/delivery.h"
#include "transfer/host_pool.h"
#include "transfer/link.h"

namespace pyloader {

// Gives the engine memory to gather into: the tensors themselves for the host, and pinned memory for a device.
class TensorDelivery final : public Delivery {
 public:
  // `link` is null for the host. Up to `batches` batches' worth of dropped host memory is kept for reuse.
  TensorDelivery(std::vector<at::ScalarType> dtypes, std::shared_ptr<HostPool> host, std::shared_ptr<Link> link,
                 size_t batches)
      : dtypes_(std::move(dtypes)), host_(std::move(host)), link_(std::move(link)), batches_(batches) {}

  bool to_device() const override { return link_ != nullptr; }
  void enter_thread() override;
  // The parcel must not outlive this object.
  std::unique_ptr<Parcel> open(std::span<const TensorSpec> tensors, std::unique_ptr<Parcel> spent) override;
  std::unique_ptr<Stage> begin_stage(const char* name) override;

 private:
  std::vector<at::ScalarType> dtypes_;
  std::shared_ptr<HostPool> host_;
  std::shared_ptr<Link> link_;
  size_t batches_;
};

// The thread that will free a host tensor also allocates it, and so never needs the lock of a worker's heap. Large ones
// have pooled memory. Small ones wait inside the parcel, and are copied out.
class TensorParcel final : public Parcel {
 public:
  uint8_t* data(size_t tensor) override { return slots_[tensor].data; }
  void send() override;
  void receive() override { shipment_.receive(); }

  // Moved out: once Python has seen a tensor, dropping a reference to it takes the GIL.
  at::Tensor take(size_t tensor);

 private:
  friend class TensorDelivery;

  struct Slot {
    uint8_t* data;
    size_t bytes;
    at::ScalarType dtype;
    at::DimVector shape;
    at::Tensor on_device = {};
    c10::DataPtr on_host = {};
  };

  static constexpr size_t kSmallBytes = 32 << 10;

  std::vector<Slot> slots_;
  Buffer small_;  // Never grows past kSmallBytes, and so never moves.
  Link* link_ = nullptr;
  std::optional<PinnedPool::Lease> lease_;
  Shipment shipment_;
};

}  // namespace pyloader
