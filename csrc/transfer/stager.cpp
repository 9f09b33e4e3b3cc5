#include "transfer/stager.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/StreamGuard.h>

#include <cstring>
#include <optional>

namespace pyloader {
namespace {

constexpr size_t kParallelBytes = size_t{2} << 20;
// Below this, staging a pinned tensor costs less than waiting for a copy straight from it.
constexpr size_t kWorthWaitingBytes = size_t{256} << 10;

// Whether its elements are all of one run of bytes, in any order of dimensions, and mean what they say.
bool is_plain_run(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && !tensor.is_conj() && !tensor.is_neg();
}

// One core cannot feed the bus, so large pieces go through torch's intra-op threads.
void fill_slab(uint8_t* target, const uint8_t* source, size_t bytes) {
  const int64_t words = bytes >= kParallelBytes && reinterpret_cast<uintptr_t>(source) % 8 == 0 ? bytes / 8 : 0;
  if (words)
    at::from_blob(target, {words}, at::kLong).copy_(at::from_blob(const_cast<uint8_t*>(source), {words}, at::kLong));
  std::memcpy(target + 8 * words, source + 8 * words, bytes - 8 * words);
}

}  // namespace

at::Tensor Stager::host_copy(const at::Tensor& source) const {
  at::Tensor copy =
      host_tensor(host_->allocate(source.nbytes()), source.nbytes(), source.sizes(), source.scalar_type());
  if (!is_plain_run(source)) {
    copy.unsafeGetTensorImpl()->empty_tensor_restride(source.suggest_memory_format());
    return copy.copy_(source);
  }
  copy.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides());
  if (source.nbytes()) std::memcpy(copy.mutable_data_ptr(), source.const_data_ptr(), source.nbytes());
  return copy;
}

std::vector<at::Tensor> Stager::send(const std::vector<at::Tensor>& tensors, const std::vector<bool>& stay,
                                     Shipment& shipment) {
  std::vector<at::Tensor> results = tensors, adopted;
  std::vector<at::Tensor*> crossing;
  size_t host_bytes = 0;
  for (size_t i = 0; i < results.size(); ++i) {
    at::Tensor& tensor = results[i];
    const c10::Device target = stay[i] ? tensor.device() : link_ ? link_->device() : c10::kCPU;
    if (!tensor.is_cpu()) {
      // On this thread's current stream, which orders it after the work that wrote the source and before any refill.
      tensor = tensor.to(target, tensor.scalar_type(), /*non_blocking=*/!target.is_cpu(), copy_);
      adopted.push_back(tensor);
      continue;
    }
    if (target.is_cpu() ? copy_ : !is_plain_run(tensor)) {
      tensor = host_copy(tensor);
      host_bytes += tensor.nbytes();
    }
    if (!target.is_cpu()) crossing.push_back(&tensor);
  }
  host_->keep_up_to(host_bytes * batches_ * 5 / 4);
  adopt(adopted, shipment);
  if (!crossing.empty()) cross(crossing, shipment);
  return results;
}

void Stager::cross(std::vector<at::Tensor*>& tensors, Shipment& shipment) {
  c10::StreamGuard on_side_stream(link_->stream());
  size_t left = 0, used = 0;
  for (const at::Tensor* tensor : tensors) left += slab_aligned(tensor->nbytes());
  std::optional<PinnedPool::Lease> slab;
  bool reads_source = false;

  for (at::Tensor* tensor : tensors) {
    const at::Tensor source = std::exchange(*tensor, {});
    *tensor = at::empty_strided(source.sizes(), source.strides(), source.options().device(link_->device()));
    shipment.tensors.push_back(*tensor);
    const size_t bytes = source.nbytes();
    if ((!copy_ || bytes >= kWorthWaitingBytes) && source.is_pinned()) {
      Timed timed(link_->copying());
      tensor->copy_(source, /*non_blocking=*/true);
      reads_source = true;
      left -= slab_aligned(bytes);
      continue;
    }
    for (size_t done = 0; done < bytes;) {
      if (!slab || used == slab->capacity()) {
        Timed timed(link_->copying());
        slab.emplace(link_->pinned(), std::min(left, kSlabBytes));
        used = 0;
      }
      const size_t piece = std::min(bytes - done, slab->capacity() - used);
      fill_slab(slab->data() + used, static_cast<const uint8_t*>(source.const_data_ptr()) + done, piece);
      Timed timed(link_->copying());
      Link::start_copy(slab->data() + used, piece, *tensor, done);
      done += piece, used += slab_aligned(piece), left -= slab_aligned(piece);
    }
  }
  Timed timed(link_->copying());
  shipment.marks.push_back(slab ? slab->finish() : std::make_shared<const Mark>(link_->stream()));
  if (reads_source && copy_) shipment.marks.back()->wait_on_host();
}

void Stager::adopt(const std::vector<at::Tensor>& tensors, Shipment& shipment) const {
  const size_t before = shipment.tensors.size();
  for (const at::Tensor& tensor : tensors) {
    if (link_ && tensor.device() == link_->device()) shipment.tensors.push_back(tensor);
  }
  if (shipment.tensors.size() > before) {
    c10::DeviceGuard on(link_->device());
    shipment.marks.push_back(std::make_shared<const Mark>(current_stream(link_->device())));
  }
}

}  // namespace pyloader
