#pragma once

#include "workers/shared_slots.h"

namespace pyloader {

// One worker's side of a slot table. From a claim until its deposit or result, the worker holds one slot.
class WorkerSlot : public SharedSlots {
 public:
  // It makes a descriptor of its own.
  WorkerSlot(int descriptor, int32_t worker);

  // Starts a thread that kills this process once the parent is gone, even if all others hang.
  void die_with_parent() const;

  bool stopped() const { return header().stopped; }
  std::atomic<int64_t>& row() const { return progress(worker_).row; }

  // A row of the oldest task that nobody has begun; or else of the oldest with `least_rows` left. With `eager`, of
  // whichever is older. It may give up early.
  std::optional<uint32_t> claim(bool eager, uint32_t least_rows, std::chrono::milliseconds timeout);
  std::optional<uint32_t> next_row();
  size_t slot() const { return slot_; }
  uint32_t rows() const { return at(slot_).rows; }

  uint64_t allocate(size_t bytes) { return SharedSlots::allocate(slot_, bytes); }
  // The offset of this many rows. All workers get the same, if they ask for the same size; any other gets nothing.
  std::optional<uint64_t> column(size_t number, uint64_t row_bytes, uint64_t rows);
  bool has_columns() const { return at(slot_).columns[0].row_bytes != 0; }
  // Where these bytes lie in the slot, if they do.
  std::optional<uint64_t> offset_of(const void* data) const;
  const std::shared_ptr<Mapping>& memory();

  // Whether all other rows are deposited.
  bool has_the_rest(uint32_t rows) const { return at(slot_).deposited + rows == at(slot_).rows; }
  // Leaves some rows to the worker that finishes the task. True if that is this one after all.
  bool deposit(uint32_t rows, std::string_view part);
  std::vector<std::string_view> parts();
  void finish(std::string_view result);

 private:
  std::optional<uint32_t> take_row(Slot& slot, uint64_t ticket);

  const int32_t worker_;
  size_t slot_ = 0;
  std::vector<std::shared_ptr<Mapping>> given_out_;  // For the slot that is held, which may have grown meanwhile.
};

}  // namespace pyloader
