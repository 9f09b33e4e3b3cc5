#include "transfer/tensor_delivery.h"

#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>

namespace pyloader {

void TensorDelivery::enter_thread() {
  if (link_) pyloader::enter_thread(link_->stream());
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

TensorDelivery::Sizes TensorDelivery::sizes_of(std::span<const TensorSpec> tensors) const {
  Sizes sizes;
  for (const TensorSpec& spec : tensors) (is_uploaded(spec) ? sizes.pinned : sizes.host) += slab_aligned(spec.bytes);
  return sizes;
}

// Each batch that is being made holds a slab, which may be nearly twice its size.
size_t TensorDelivery::room_for(std::span<const TensorSpec> tensors, size_t other_bytes) {
  const auto [pinned, host] = sizes_of(tensors);
  state_->limit.count(std::max(pinned + host + other_bytes, link_ ? PinnedPool::slab_for(pinned) : 0));
  return state_->limit.ahead();
}

std::unique_ptr<BatchBuffers> TensorDelivery::open(std::span<const TensorSpec> tensors,
                                                   std::unique_ptr<BatchBuffers> spent) {
  std::unique_ptr<TensorBuffers> buffers(spent ? static_cast<TensorBuffers*>(spent.release()) : new TensorBuffers);
  buffers->slots_.clear();
  buffers->small_.truncate(0);
  const Sizes sizes = sizes_of(tensors);
  host_->keep_up_to(sizes.host * state_->limit.alive() * 5 / 4);

  buffers->link_ = nullptr;
  if (std::ranges::any_of(tensors, [&](const TensorSpec& spec) { return is_uploaded(spec); })) {
    Timed timed(state_->copying);
    buffers->link_ = link_.get(), buffers->copying_ = &state_->copying;
    buffers->lease_.emplace(link_->pinned(), sizes.pinned);
  }
  buffers->slots_.reserve(tensors.size());
  size_t offset = 0;
  for (const TensorSpec& spec : tensors) {
    const at::IntArrayRef shape(spec.shape.data(), spec.shape.size());
    const at::ScalarType dtype = dtypes_.at(spec.dtype.code);
    TensorBuffers::Slot& slot = buffers->slots_.emplace_back(
        TensorBuffers::Slot{nullptr, spec.bytes, dtype, at::DimVector(shape), is_uploaded(spec)});
    if (slot.is_uploaded) {
      slot.data = buffers->lease_->data() + std::exchange(offset, offset + slab_aligned(spec.bytes));
    } else if (spec.bytes < HostPool::kSmallestPooled &&
               buffers->small_.size() + slab_aligned(spec.bytes) <= TensorBuffers::kSmallBytes) {
      buffers->small_.reserve(TensorBuffers::kSmallBytes);
      slot.data = buffers->small_.extend(slab_aligned(spec.bytes));
    } else {
      slot.on_host = host_->allocate(spec.bytes);
      slot.data = static_cast<uint8_t*>(slot.on_host.get());
    }
  }
  return buffers;
}

at::Tensor TensorBuffers::take(size_t tensor) {
  Slot& slot = slots_[tensor];
  if (slot.on_device.defined()) return std::move(slot.on_device);
  if (!slot.on_host) {
    slot.on_host = c10::GetCPUAllocator()->allocate(slot.bytes);
    if (slot.bytes) std::memcpy(slot.on_host.get(), slot.data, slot.bytes);
  }
  return host_tensor(std::move(slot.on_host), slot.bytes, slot.shape, slot.dtype);
}

// Device memory is taken only now, so a batch is gathered while the device catches up.
void TensorBuffers::send() {
  if (!link_) return;
  link_->admit(pending_);
  Timed timed(*copying_);
  OnStream on_side_stream(link_->stream());
  for (Slot& slot : slots_) {
    if (!slot.is_uploaded) continue;
    slot.on_device = at::empty(slot.shape, at::dtype(slot.dtype).device(link_->device()));
    pending_.add(slot.on_device);
    Link::start_copy(slot.data, slot.bytes, slot.on_device);
  }
  pending_.arrives_at(lease_->finish());
}

}  // namespace pyloader
