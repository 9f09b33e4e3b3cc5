#include "transfer/tensor_delivery.h"

#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/StreamGuard.h>

namespace pyloader {

void TensorDelivery::enter_thread() {
  if (link_) link_->enter_thread();
}

std::unique_ptr<Stage> TensorDelivery::begin_stage(const char* name) {
  struct Recorded final : Stage {
    explicit Recorded(at::StepCallbacks&& callbacks) : function(std::move(callbacks)) {}
    at::RecordFunction function;
  };
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
  if (!callbacks) return nullptr;
  auto stage = std::make_unique<Recorded>(std::move(*callbacks));
  stage->function.before(name, c10::ArrayRef<const c10::IValue>());
  return stage;
}

std::unique_ptr<Parcel> TensorDelivery::open(std::span<const TensorSpec> tensors, std::unique_ptr<Parcel> spent) {
  std::unique_ptr<TensorParcel> parcel(spent ? static_cast<TensorParcel*>(spent.release()) : new TensorParcel);
  parcel->slots_.clear();
  parcel->small_.truncate(0);
  const auto crosses = [&](const TensorSpec& spec) { return link_ && !spec.on_host; };
  size_t pinned_bytes = 0, host_bytes = 0;
  for (const TensorSpec& spec : tensors) (crosses(spec) ? pinned_bytes : host_bytes) += slab_aligned(spec.bytes);
  host_->keep_up_to(host_bytes * batches_ * 5 / 4);

  c10::OptionalStreamGuard on_side_stream;
  if (link_) {
    on_side_stream.reset_stream(link_->stream());
    Timed timed(link_->copying());
    parcel->link_ = link_.get();
    parcel->lease_.emplace(link_->pinned(), pinned_bytes);
  }
  parcel->slots_.reserve(tensors.size());
  size_t offset = 0;
  for (const TensorSpec& spec : tensors) {
    const at::IntArrayRef shape(spec.shape.data(), spec.shape.size());
    const at::ScalarType dtype = dtypes_.at(spec.dtype.code);
    TensorParcel::Slot& slot =
        parcel->slots_.emplace_back(TensorParcel::Slot{nullptr, spec.bytes, dtype, at::DimVector(shape)});
    if (crosses(spec)) {
      slot.on_device = at::empty(shape, at::dtype(dtype).device(link_->device()));
      slot.data = parcel->lease_->data() + std::exchange(offset, offset + slab_aligned(spec.bytes));
    } else if (spec.bytes < HostPool::kSmallestPooled &&
               parcel->small_.size() + slab_aligned(spec.bytes) <= TensorParcel::kSmallBytes) {
      parcel->small_.reserve(TensorParcel::kSmallBytes);
      slot.data = parcel->small_.extend(slab_aligned(spec.bytes));
    } else {
      slot.on_host = host_->allocate(spec.bytes);
      slot.data = static_cast<uint8_t*>(slot.on_host.get());
    }
  }
  return parcel;
}

at::Tensor TensorParcel::take(size_t tensor) {
  Slot& slot = slots_[tensor];
  if (slot.on_device.defined()) return std::move(slot.on_device);
  if (!slot.on_host) {
    slot.on_host = c10::GetCPUAllocator()->allocate(slot.bytes);
    if (slot.bytes) std::memcpy(slot.on_host.get(), slot.data, slot.bytes);
  }
  return host_tensor(std::move(slot.on_host), slot.bytes, slot.shape, slot.dtype);
}

void TensorParcel::send() {
  if (!link_) return;
  Timed timed(link_->copying());
  c10::StreamGuard on_side_stream(link_->stream());
  for (const Slot& slot : slots_) {
    if (!slot.on_device.defined()) continue;
    Link::start_copy(slot.data, slot.bytes, slot.on_device);
    shipment_.tensors.push_back(slot.on_device);
  }
  shipment_.marks.push_back(lease_->finish());
}

}  // namespace pyloader
