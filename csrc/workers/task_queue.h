#pragma once

#include "common/fork.h"
#include "workers/shared_slots.h"

namespace pyloader {

// The parent's side of a slot table. Any thread may `wait` at any time; all other calls come one at a time.
//
// It holds a lock on the file, which the kernel lifts however the process ends. The workers die when it does.
class TaskQueue : public SharedSlots {
 public:
  TaskQueue(size_t slots, size_t workers);
  ~TaskQueue() { close(); }

  int descriptor() const { return file_.get(); }
  bool inherited() const { return fork_.inherited(); }
  uint64_t latest() const { return header().latest; }

  // Workers claim its `rows` one by one. A ticket that was posted before is ignored, so a call can be repeated.
  void post(uint64_t ticket, int32_t worker, uint32_t rows, std::string_view task);

  // The slot with the oldest ticket, if any is posted.
  std::optional<size_t> oldest() const;
  // A slot that has its result: the oldest, or unless `in_order`, any. It may give up early.
  std::optional<size_t> wait(bool in_order, std::chrono::milliseconds timeout) const;
  void end_waits() const { header().finished.ring(INT32_MAX); }
  std::string_view result(size_t slot) { return record(slot, at(slot).result); }
  void release(uint64_t ticket);
  // Releases the tasks that no worker has begun.
  void withdraw();

  // The slot is not used again while this is open, in this process or in any that is forked meanwhile.
  // It is closed from the start if the process has no descriptor to spare.
  Descriptor lend(size_t slot);
  size_t loans();

  // The slot that a worker is at, and its row there.
  std::optional<std::pair<size_t, int64_t>> held_by(size_t worker) const;

  // Has each worker leave after its row.
  void stop();
  // Frees all memory that is not lent, and kills the workers.
  void close();

 private:
  bool is_lent(size_t slot);

  const ForkWitness fork_;
  std::vector<Descriptor> loans_;  // The reading end of a pipe for each slot that is lent.
};

}  // namespace pyloader
