#pragma once

#include "common/fork.h"
#include "workers/shared_slots.h"

namespace pyloader {

// The parent's side of SharedSlots: it posts tasks and collects results.
//
// Any thread may `wait` at any time; all other calls come one at a time.
// It holds a lock on the file, which the kernel releases however the process ends. The workers then kill themselves.
class TaskQueue : public SharedSlots {
 public:
  TaskQueue(size_t slots, size_t workers);
  ~TaskQueue() { close(); }

  int descriptor() const { return file_.get(); }
  bool inherited() const { return fork_.inherited(); }
  uint64_t latest() const { return header().latest; }

  // Workers claim the task's `rows` one by one. A ticket that was posted before is ignored, so a call can be repeated.
  void post(uint64_t ticket, int32_t worker, uint32_t rows, std::string_view task);

  // The slot with the oldest ticket, if any is posted.
  std::optional<size_t> oldest() const;
  // Waits for a slot that has its result: the oldest, or unless `in_order`, any. It may give up before the timeout.
  std::optional<size_t> wait(bool in_order, std::chrono::milliseconds timeout) const;
  void end_waits() const { header().finished.wake(INT32_MAX); }
  std::string_view result(size_t slot) { return record(slot, at(slot).result); }
  void release(uint64_t ticket);
  // Releases the tasks that no worker has begun.
  void withdraw();

  // Keeps the slot from being reused while the returned descriptor is open, here or in any child forked meanwhile.
  // The descriptor is invalid if the process has none to spare.
  Descriptor lend(size_t slot);
  size_t loans();  // How many slots are lent.

  // The slot that a worker is working on, and its row there.
  std::optional<std::pair<size_t, int64_t>> held_by(size_t worker) const;

  // Makes each worker exit after its current row.
  void stop();
  // Frees all memory that is not lent, and kills the workers.
  void close();

 private:
  bool is_lent(size_t slot);

  const ForkWitness fork_;
  std::vector<Descriptor> lent_pipes_;  // The reading end of a pipe for each slot that is lent.
};

}  // namespace pyloader
