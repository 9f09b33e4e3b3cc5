#include "transfer/link.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace pyloader {

void Shipment::receive() {
  if (tensors.empty()) return;
  const c10::Device device = tensors.front().device();
  c10::DeviceGuard on(device);
  const c10::impl::VirtualGuardImpl backend(device.type());
  const c10::Stream consumer = backend.getStream(device);
  for (const auto& mark : marks) mark->hold_back(consumer);
  for (const at::Tensor& tensor : tensors) backend.recordDataPtrOnStream(tensor.storage().data_ptr(), consumer);
  marks.clear();
  tensors.clear();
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
