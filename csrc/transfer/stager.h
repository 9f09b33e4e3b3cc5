#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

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
  Stager(std::shared_ptr<HostPool> host, std::shared_ptr<Link> link, size_t batches, bool copy)
      : host_(std::move(host)), link_(std::move(link)), batches_(batches), copy_(copy) {}

  // Takes strided tensors without gradients. Those that `stay` are at most copied where they are.
  std::vector<at::Tensor> send(const std::vector<at::Tensor>& tensors, const std::vector<bool>& stay,
                               Shipment& shipment);

  // Adds device tensors that work on the calling thread's current stream produces.
  void adopt(const std::vector<at::Tensor>& tensors, Shipment& shipment) const;

  const std::shared_ptr<Link>& link() const { return link_; }

 private:
  at::Tensor host_copy(const at::Tensor& source) const;
  void cross(std::vector<at::Tensor*>& tensors, Shipment& shipment);

  std::shared_ptr<HostPool> host_;
  std::shared_ptr<Link> link_;
  size_t batches_;
  bool copy_;
};

}  // namespace pyloader
