#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "transfer/borrowed_buffers.h"
#include "transfer/copier.h"
#include "transfer/device_link.h"
#include "transfer/host_pool.h"

namespace pyloader {

// Copies existing tensors, such as the user's, to the target. One thread uses it at a time.
//
// Host tensors go in pieces, through slabs of a fixed greatest size: the pinned memory needed does not grow with the
// batch, and staging one piece overlaps the copy of the one before it.
class Stager {
 public:
  static constexpr size_t kSlabBytes = size_t{8} << 20;

  // `link` is null for the host. With `copy`, the caller may overwrite its tensors as soon as send() returns.
  Stager(std::shared_ptr<HostPool> host, std::shared_ptr<Link> link, std::shared_ptr<TransferState> state,
         size_t threads, bool copy);

  // Takes strided tensors without gradients. Those flagged in `stay` keep their device, but `copy` still applies.
  std::vector<at::Tensor> send(const std::vector<at::Tensor>& tensors, const std::vector<bool>& stay,
                               PendingCopy& pending);

  // Adds to `pending` the device tensors that work on the calling thread's current stream is producing.
  void adopt(const std::vector<at::Tensor>& tensors, PendingCopy& pending) const;

  const std::shared_ptr<Link>& link() const { return link_; }
  // Empty if the target is the host.
  std::optional<BorrowedBuffers>& borrowed() { return borrowed_; }

 private:
  struct Upload {
    at::Tensor source;
    at::Tensor* result;
  };

  at::Tensor host_copy(const at::Tensor& source) const;
  void upload_all(const std::vector<at::Tensor*>& tensors, PendingCopy& pending);
  void allocate(const Upload& upload, PendingCopy& pending) const;
  void send_staged(const std::vector<Upload>& staged, size_t left, std::optional<PinnedPool::Lease>& slab);

  std::shared_ptr<HostPool> host_;
  std::shared_ptr<Link> link_;
  std::shared_ptr<TransferState> state_;
  bool copy_;
  Copier copier_;
  std::optional<BorrowedBuffers> borrowed_;
};

}  // namespace pyloader
