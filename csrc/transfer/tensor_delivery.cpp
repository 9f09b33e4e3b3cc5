#include "transfer/tensor_delivery.h"

#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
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

std::unique_ptr<Parcel> TensorDelivery::open(std::span<const TensorSpec> tensors) {
  auto parcel = std::make_unique<TensorParcel>();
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
    if (crosses(spec)) {
      parcel->slots_.push_back(
          {at::empty(shape, at::dtype(dtype).device(link_->device())), parcel->lease_->data() + offset});
      offset += slab_aligned(spec.bytes);
    } else {
      at::Tensor tensor = host_->empty(shape, dtype, spec.bytes);
      auto* data = static_cast<uint8_t*>(tensor.storage().mutable_data());
      parcel->slots_.push_back({std::move(tensor), data});
    }
  }
  return parcel;
}

void TensorParcel::send() {
  if (!link_) return;
  Timed timed(link_->copying());
  c10::StreamGuard on_side_stream(link_->stream());
  for (const Slot& slot : slots_) {
    if (slot.tensor.is_cpu()) continue;
    Link::start_copy(slot.data, slot.tensor.nbytes(), slot.tensor);
    shipment_.tensors.push_back(slot.tensor);
  }
  shipment_.marks.push_back(lease_->finish());
}

}  // namespace pyloader
