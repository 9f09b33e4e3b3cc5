#pragma once

#include <c10/core/Storage.h>

#include <deque>
#include <memory>
#include <vector>

#include "transfer/streams.h"

namespace pyloader {

// The user's pinned tensors that copies are reading. torch's allocator keeps its own blocks until then, but memory that
// another library pinned would be gone with its last reference.
//
// Dropping a storage may need the GIL, so only repay() and the destructor drop any. They do not wait.
class BorrowedBuffers {
 public:
  explicit BorrowedBuffers(c10::Stream stream) : stream_(stream) {}

  // Before a copy from it is started on the stream.
  void borrow(const c10::Storage& pinned);
  // All that was borrowed since the last call is due at this mark.
  void due_at(std::shared_ptr<const StreamEvent> copied);

  // Until no more than this many batches are being read.
  void wait_until_at_most(size_t batches) const;
  // Until all that is held may be dropped.
  void wait_for_all() const;

  // Drops what has been copied.
  void repay();

 private:
  struct Loan {
    std::shared_ptr<const StreamEvent> copied;
    std::vector<c10::Storage> foreign;
  };

  const c10::Stream stream_;
  std::vector<c10::Storage> undated_;
  std::deque<Loan> loans_;  // Oldest first.
};

}  // namespace pyloader
