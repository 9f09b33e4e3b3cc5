#pragma once

#include <c10/core/Storage.h>

#include <deque>
#include <memory>
#include <vector>

#include "transfer/streams.h"

namespace pyloader {

// Keeps the user's pinned tensors alive while copies read them. torch's allocator does that for its own blocks, but
// memory that another library pinned would be freed with its last reference.
//
// Dropping a storage may need the GIL, so only release_copied() and the destructor drop any. They do not wait.
class BorrowedBuffers {
 public:
  explicit BorrowedBuffers(c10::Stream stream) : stream_(stream) {}

  // Call before starting a copy from `pinned` on the stream.
  void borrow(const c10::Storage& pinned);
  // Keeps all that was borrowed since the last call until this event is reached.
  void keep_until(std::shared_ptr<const StreamEvent> copied);

  // Waits until copies are reading no more than this many batches.
  void wait_until_at_most(size_t batches) const;
  // Waits until every storage may be dropped.
  void wait_for_all() const;
  // Drops the storages whose copies have finished.
  void release_copied();

 private:
  struct Batch {
    std::shared_ptr<const StreamEvent> copied;
    std::vector<c10::Storage> foreign;
  };

  const c10::Stream stream_;
  std::vector<c10::Storage> incoming_;  // Borrowed since the last keep_until().
  std::deque<Batch> batches_;           // Oldest first.
};

}  // namespace pyloader
