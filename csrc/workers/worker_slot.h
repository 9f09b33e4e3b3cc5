#pragma once

#include "workers/shared_slots.h"

namespace pyloader {

// One worker's side of SharedSlots. From a claim until its deposit or result, the worker holds one slot.
class WorkerSlot : public SharedSlots {
 public:
  // Duplicates `descriptor`.
  WorkerSlot(int descriptor, int32_t worker);

  // Starts a thread that kills this process once the parent is gone, even if all other threads hang.
  void die_with_parent() const;

  bool stopped() const { return header().stopped; }
  std::atomic<int64_t>& row() const { return progress(worker_).row; }

  // Claims a row of the oldest task that nobody has begun; or else of the oldest with `least_rows` left. With `eager`,
  // of whichever is older. It may give up before the timeout.
  std::optional<uint32_t> claim(bool eager, uint32_t least_rows, std::chrono::milliseconds timeout);
  std::optional<uint32_t> next_row();
  size_t slot() const { return slot_; }
  uint32_t rows() const { return at(slot_).rows; }

  uint64_t allocate(size_t bytes) { return SharedSlots::allocate(slot_, bytes); }
  // The offset of a column's memory. The first worker to ask allocates it; one with another `row_bytes` gets nothing.
  std::optional<uint64_t> column(size_t number, uint64_t row_bytes, uint64_t rows);
  bool has_columns() const { return at(slot_).columns[0].row_bytes != 0; }
  // Where these bytes lie in the slot, if they do.
  std::optional<uint64_t> offset_of(const void* data) const;
  const std::shared_ptr<Mapping>& memory();

  // Whether these rows are the task's last, all others having been deposited.
  bool has_the_rest(uint32_t rows) const { return at(slot_).deposited + rows == at(slot_).rows; }
  // Leaves finished rows for the worker that will collate the task. True if they were the last, so this worker must.
  bool deposit(uint32_t rows, std::string_view part);
  std::vector<std::string_view> parts();
  void finish(std::string_view result);

 private:
  std::optional<uint32_t> take_row(Slot& slot, uint64_t ticket);

  const int32_t worker_;
  size_t slot_ = 0;
  std::vector<std::shared_ptr<Mapping>> returned_;  // All that memory() has returned for this task, as it grew.
};

}  // namespace pyloader
