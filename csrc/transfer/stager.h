#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "transfer/borrowed_buffers.h"
#include "transfer/copier.h"
#include "transfer/host_pool.h"
#include "transfer/link.h"

namespace pyloader {

// Sends tensors that someone else made. One thread uses it at a time.
//
// Host tensors cross in pieces, through slabs of a fixed greatest size: the pinned memory needed does not grow with the
// batch, and staging one piece overlaps the copy of the one before it.
class Stager {
 public:
  static constexpr size_t kSlabBytes = size_t{8} << 20;

  // `link` is null for the host. With `copy`, the caller may overwrite its tensors as soon as send() returns.
  Stager(std::shared_ptr<HostPool> host, std::shared_ptr<Link> link, std::shared_ptr<TransferState> transfer_state,
         size_t threads, bool copy);

  // Takes strided tensors without gradients. Those that `stay` are at most copied where they are.
  std::vector<at::Tensor> send(const std::vector<at::Tensor>& tensors, const std::vector<bool>& stay,
                               PendingCopy& pending_copy);

  // Adds device tensors that work on the calling thread's current stream produces.
  void adopt(const std::vector<at::Tensor>& tensors, PendingCopy& pending_copy) const;

  const std::shared_ptr<Link>& link() const { return link_; }
  // Absent for the host.
  std::optional<BorrowedBuffers>& loans() { return loans_; }

 private:
  struct Crossing {
    at::Tensor source;
    at::Tensor* result;
  };

  at::Tensor host_copy(const at::Tensor& source) const;
  void cross(const std::vector<at::Tensor*>& tensors, PendingCopy& pending_copy);
  void allocate(const Crossing& crossing, PendingCopy& pending_copy) const;
  void send_staged(const std::vector<Crossing>& staged, size_t left, std::optional<PinnedPool::Lease>& slab);

  std::shared_ptr<HostPool> host_;
  std::shared_ptr<Link> link_;
  std::shared_ptr<TransferState> transfer_state_;
  bool copy_;
  Copier copier_;
  std::optional<BorrowedBuffers> loans_;
};

}  // namespace pyloader
