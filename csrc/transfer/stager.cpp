#include "transfer/stager.h"

#include <ATen/ops/empty_strided.h>

#include <cstring>

namespace pyloader {
namespace {

// Below this, staging a pinned tensor costs less than waiting for a copy straight from it.
constexpr size_t kWorthWaitingBytes = size_t{256} << 10;

// Whether its elements are all of one run of bytes, in any order of dimensions, and mean what they say.
bool is_plain_run(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && !tensor.is_conj() && !tensor.is_neg();
}

}  // namespace

Stager::Stager(std::shared_ptr<HostPool> host, std::shared_ptr<Link> link,
               std::shared_ptr<TransferState> transfer_state, size_t threads, bool copy)
    : host_(std::move(host)),
      link_(std::move(link)),
      transfer_state_(std::move(transfer_state)),
      copy_(copy),
      copier_(threads) {
  if (link_) loans_.emplace(link_->stream());
}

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
                                     PendingCopy& pending_copy) {
  for (const at::Tensor& tensor : tensors) pending_copy.bytes += tensor.nbytes();
  transfer_state_->limit.count(pending_copy.bytes);
  std::vector<at::Tensor> results = tensors, adopted;
  std::vector<at::Tensor*> crossing;
  size_t host_bytes = 0;
  for (size_t i = 0; i < results.size(); ++i) {
    at::Tensor& tensor = results[i];
    const c10::Device target = stay[i] ? tensor.device() : link_ ? link_->device() : c10::kCPU;
    if (!tensor.is_cpu()) {
      if (link_ && target == link_->device()) link_->admit(pending_copy);
      OnDevice on(tensor.device());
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
  host_->keep_up_to(host_bytes * transfer_state_->limit.alive() * 5 / 4);
  adopt(adopted, pending_copy);
  if (!crossing.empty()) cross(crossing, pending_copy);
  return results;
}

void Stager::cross(const std::vector<at::Tensor*>& tensors, PendingCopy& pending_copy) {
  OnStream on_side_stream(link_->stream());
  std::vector<Crossing> direct, staged;
  size_t staged_bytes = 0;
  for (at::Tensor* tensor : tensors) {
    const bool as_it_is = (!copy_ || tensor->nbytes() >= kWorthWaitingBytes) && tensor->is_pinned();
    if (!as_it_is) staged_bytes += slab_aligned(tensor->nbytes());
    (as_it_is ? direct : staged).push_back({*tensor, tensor});
  }
  std::optional<PinnedPool::Lease> slab;
  {
    Timed timed(transfer_state_->copying);
    loans_->wait_until_at_most(transfer_state_->limit.ahead());
    if (staged_bytes) slab.emplace(link_->pinned(), std::min(staged_bytes, kSlabBytes));
  }
  link_->admit(pending_copy);

  for (const Crossing& crossing : direct) {
    allocate(crossing, pending_copy);
    loans_->borrow(crossing.source.storage());
    Timed timed(transfer_state_->copying);
    crossing.result->copy_(crossing.source, /*non_blocking=*/true);
  }
  for (const Crossing& crossing : staged) allocate(crossing, pending_copy);
  if (slab) send_staged(staged, staged_bytes, slab);

  Timed timed(transfer_state_->copying);
  const std::shared_ptr<const StreamEvent> copied =
      slab ? slab->finish() : std::make_shared<const StreamEvent>(link_->stream());
  pending_copy.arrives_at(copied);
  if (direct.empty()) return;
  loans_->due_at(copied);
  if (copy_) copied->wait_on_host();
}

void Stager::allocate(const Crossing& crossing, PendingCopy& pending_copy) const {
  const at::Tensor& source = crossing.source;
  *crossing.result = at::empty_strided(source.sizes(), source.strides(), source.options().device(link_->device()));
  pending_copy.add(*crossing.result);
}

// Through `slab`, and through further ones as each fills up. `left` is what the tensors take in slabs.
void Stager::send_staged(const std::vector<Crossing>& staged, size_t left, std::optional<PinnedPool::Lease>& slab) {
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
      Timed timed(transfer_state_->copying);
      for (const Piece& piece : pieces) {
        Link::start_copy(slab->data() + piece.in_slab, piece.bytes, piece.target, piece.offset);
      }
      if (left > 0) slab.emplace(link_->pinned(), std::min(left, kSlabBytes));
      pieces.clear(), used = 0;
    }
  }
}

void Stager::adopt(const std::vector<at::Tensor>& tensors, PendingCopy& pending_copy) const {
  bool any = false;
  for (const at::Tensor& tensor : tensors) {
    if (link_ && tensor.device() == link_->device()) pending_copy.add(tensor), any = true;
  }
  if (!any) return;
  link_->admit(pending_copy);
  pending_copy.arrives_at(std::make_shared<const StreamEvent>(current_stream(link_->device())));
}

}  // namespace pyloader
