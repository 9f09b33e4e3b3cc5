#include "transfer/stager.h"

#include <ATen/ops/empty_strided.h>

#include <cstring>

namespace pyloader {
namespace {

// Below this, staging a pinned tensor costs less than waiting for a copy straight from it.
constexpr size_t kWorthWaitingBytes = size_t{256} << 10;

// Whether memcpy can copy a tensor: it is dense, in any order of dimensions, with no lazy conjugation or negation.
bool is_dense_bytes(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && !tensor.is_conj() && !tensor.is_neg();
}

}  // namespace

Stager::Stager(std::shared_ptr<HostPool> host, std::shared_ptr<Link> link, std::shared_ptr<TransferState> state,
               size_t threads, bool copy)
    : host_(std::move(host)), link_(std::move(link)), state_(std::move(state)), copy_(copy), copier_(threads) {
  if (link_) borrowed_.emplace(link_->stream());
}

at::Tensor Stager::host_copy(const at::Tensor& source) const {
  at::Tensor copy =
      host_tensor(host_->allocate(source.nbytes()), source.nbytes(), source.sizes(), source.scalar_type());
  if (!is_dense_bytes(source)) {
    copy.unsafeGetTensorImpl()->empty_tensor_restride(source.suggest_memory_format());
    return copy.copy_(source);
  }
  copy.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides());
  if (source.nbytes()) std::memcpy(copy.mutable_data_ptr(), source.const_data_ptr(), source.nbytes());
  return copy;
}

std::vector<at::Tensor> Stager::send(const std::vector<at::Tensor>& tensors, const std::vector<bool>& stay,
                                     PendingCopy& pending) {
  for (const at::Tensor& tensor : tensors) pending.bytes += tensor.nbytes();
  state_->limit.count(pending.bytes);
  std::vector<at::Tensor> results = tensors, adopted;
  std::vector<at::Tensor*> to_upload;
  size_t host_bytes = 0;
  for (size_t i = 0; i < results.size(); ++i) {
    at::Tensor& tensor = results[i];
    const c10::Device target = stay[i] ? tensor.device() : link_ ? link_->device() : c10::kCPU;
    if (!tensor.is_cpu()) {
      if (link_ && target == link_->device()) link_->admit(pending);
      OnDevice on(tensor.device());
      // On this thread's current stream, which orders it after the work that wrote the source and before any refill.
      tensor = tensor.to(target, tensor.scalar_type(), /*non_blocking=*/!target.is_cpu(), copy_);
      adopted.push_back(tensor);
      continue;
    }
    if (target.is_cpu() ? copy_ : !is_dense_bytes(tensor)) {
      tensor = host_copy(tensor);
      host_bytes += tensor.nbytes();
    }
    if (!target.is_cpu()) to_upload.push_back(&tensor);
  }
  host_->keep_up_to(host_bytes * state_->limit.alive() * 5 / 4);
  adopt(adopted, pending);
  if (!to_upload.empty()) upload_all(to_upload, pending);
  return results;
}

void Stager::upload_all(const std::vector<at::Tensor*>& tensors, PendingCopy& pending) {
  OnStream on_side_stream(link_->stream());
  std::vector<Upload> direct, staged;
  size_t staged_bytes = 0;
  for (at::Tensor* tensor : tensors) {
    const bool is_direct = (!copy_ || tensor->nbytes() >= kWorthWaitingBytes) && tensor->is_pinned();
    if (!is_direct) staged_bytes += slab_aligned(tensor->nbytes());
    (is_direct ? direct : staged).push_back({*tensor, tensor});
  }
  std::optional<PinnedPool::Lease> slab;
  {
    Timed timed(state_->copying);
    borrowed_->wait_until_at_most(state_->limit.ahead());
    if (staged_bytes) slab.emplace(link_->pinned(), std::min(staged_bytes, kSlabBytes));
  }
  link_->admit(pending);

  for (const Upload& upload : direct) {
    allocate(upload, pending);
    borrowed_->borrow(upload.source.storage());
    Timed timed(state_->copying);
    upload.result->copy_(upload.source, /*non_blocking=*/true);
  }
  for (const Upload& upload : staged) allocate(upload, pending);
  if (slab) send_staged(staged, staged_bytes, slab);

  Timed timed(state_->copying);
  const std::shared_ptr<const StreamEvent> copied =
      slab ? slab->finish() : std::make_shared<const StreamEvent>(link_->stream());
  pending.arrives_at(copied);
  if (direct.empty()) return;
  borrowed_->keep_until(copied);
  if (copy_) copied->wait_on_host();
}

void Stager::allocate(const Upload& upload, PendingCopy& pending) const {
  const at::Tensor& source = upload.source;
  *upload.result = at::empty_strided(source.sizes(), source.strides(), source.options().device(link_->device()));
  pending.add(*upload.result);
}

// Copies through `slab`, and through further slabs as each fills up. `left` is the bytes that the tensors need there.
void Stager::send_staged(const std::vector<Upload>& staged, size_t left, std::optional<PinnedPool::Lease>& slab) {
  struct Piece {
    const at::Tensor& target;
    size_t offset, bytes, in_slab;
  };
  std::vector<Piece> pieces;
  size_t used = 0;
  for (const auto& [source, result] : staged) {
    for (size_t done = 0; done < source.nbytes();) {
      const size_t bytes = std::min(source.nbytes() - done, slab->capacity() - used);
      copier_.add(slab->data() + used, static_cast<const uint8_t*>(source.const_data_ptr()) + done, bytes);
      pieces.push_back({*result, done, bytes, used});
      done += bytes, used += slab_aligned(bytes), left -= slab_aligned(bytes);
      if (left > 0 && used < slab->capacity()) continue;

      copier_.run();
      Timed timed(state_->copying);
      for (const Piece& piece : pieces) {
        Link::start_copy(slab->data() + piece.in_slab, piece.bytes, piece.target, piece.offset);
      }
      if (left > 0) slab.emplace(link_->pinned(), std::min(left, kSlabBytes));
      pieces.clear(), used = 0;
    }
  }
}

void Stager::adopt(const std::vector<at::Tensor>& tensors, PendingCopy& pending) const {
  bool any = false;
  for (const at::Tensor& tensor : tensors) {
    if (link_ && tensor.device() == link_->device()) pending.add(tensor), any = true;
  }
  if (!any) return;
  link_->admit(pending);
  pending.arrives_at(std::make_shared<const StreamEvent>(current_stream(link_->device())));
}

}  // namespace pyloader
