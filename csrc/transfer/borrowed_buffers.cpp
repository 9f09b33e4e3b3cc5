#include "transfer/borrowed_buffers.h"

#include <ATen/core/CachingHostAllocator.h>

#include <algorithm>

#include "transfer/forks.h"

namespace pyloader {

void BorrowedBuffers::borrow(const c10::Storage& pinned) {
  const c10::DataPtr& memory = pinned.data_ptr();
  if (at::getHostAllocator(stream_.device_type())->record_event(memory.get(), memory.get_context(), stream_)) {
    leak_in_children(pinned);
  } else {
    incoming_.push_back(pinned);
  }
}

void BorrowedBuffers::keep_until(std::shared_ptr<const StreamEvent> copied) {
  batches_.push_back({std::move(copied), std::exchange(incoming_, {})});
}

void BorrowedBuffers::wait_until_at_most(size_t batches) const {
  if (batches_.size() > batches) batches_[batches_.size() - batches - 1].copied->wait_on_host();
}

void BorrowedBuffers::wait_for_all() const {
  if (incoming_.empty() && std::ranges::all_of(batches_, [](const Batch& batch) { return batch.foreign.empty(); }))
    return;
  try {
    StreamEvent(stream_).wait_on_host();
  } catch (const c10::Error&) {
    // Only a failed device gets here, and it runs no more copies.
  }
}

void BorrowedBuffers::release_copied() {
  while (!batches_.empty() && batches_.front().copied->reached()) batches_.pop_front();
}

}  // namespace pyloader
