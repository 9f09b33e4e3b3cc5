#include "transfer/device_link.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "transfer/forks.h"

namespace pyloader {

void PendingCopy::add(const at::Tensor& tensor) {
  leak_in_children(tensor.storage());
  tensors_.push_back(tensor);
}

void PendingCopy::receive() {
  if (tensors_.empty()) return;
  const c10::Device device = tensors_.front().device();
  OnDevice on(device);
  const c10::impl::VirtualGuardImpl backend(device.type());
  const c10::Stream consumer = backend.getStream(device);
  for (const auto& event : events_) event->wait_on_stream(consumer);
  for (const at::Tensor& tensor : tensors_) backend.recordDataPtrOnStream(tensor.storage().data_ptr(), consumer);
  lead_->hand_over(consumer);
  *this = {};
}

Link::Link(c10::Device device, size_t threads, std::shared_ptr<TransferState> state)
    : per_device_(PerDevice::of(device)),
      state_(std::move(state)),
      pinned_(per_device_, std::min(threads + 2, state_->limit.depth() + 1), state_->limit),
      lead_(std::make_shared<Lead>(per_device_)) {}

void Link::admit(PendingCopy& pending) {
  if (pending.lead_) return;
  Timed timed(state_->held_back);
  pending.held_back_ = lead_->add(state_->limit.alive());
  pending.lead_ = lead_;
}

void Link::start_copy(const uint8_t* pinned, size_t bytes, const at::Tensor& target, size_t offset) {
  if (bytes == 0) return;
  // As plain bytes, any dtype and any order of dimensions is one copy with no kernel.
  const auto size = static_cast<int64_t>(bytes);
  auto window = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(target.storage()), target.key_set(),
                                                         c10::scalarTypeToTypeMeta(at::kByte));
  window.unsafeGetTensorImpl()->set_sizes_contiguous({size});
  window.unsafeGetTensorImpl()->set_storage_offset(static_cast<int64_t>(offset));
  window.copy_(at::from_blob(const_cast<uint8_t*>(pinned), {size}, at::kByte), /*non_blocking=*/true);
}

}  // namespace pyloader
