#include "workers/task_queue.h"

#include <fcntl.h>
#include <poll.h>

namespace pyloader {

TaskQueue::TaskQueue(size_t slots, size_t workers) : SharedSlots(slots, workers), lent_pipes_(slots) {
  flock lock{};
  lock.l_type = F_WRLCK;
  or_throw(fcntl(file_.get(), F_SETLK, &lock));
}

void TaskQueue::post(uint64_t ticket, int32_t worker, uint32_t rows, std::string_view task) {
  if (fork_.inherited()) throw std::runtime_error(kForkedLoop);
  if (ticket <= latest()) return;
  // Touch as few slots as possible, and give a worker one whose pages it has already faulted in.
  std::optional<size_t> found;
  for (size_t slot = 0; slot < header().slots; ++slot) {
    if (at(slot).ticket || is_lent(slot)) continue;
    if (!found || (used(slot) && at(slot).worker == worker)) found = slot;
    if (!used(slot) || at(slot).worker == worker) break;
  }
  if (!found) throw std::logic_error("more tasks were posted than there are slots");
  Slot& slot = at(*found);
  slot.worker = worker, slot.rows = rows, slot.deposited = 0;
  slot.used = slot.last_part = slot.result = 0;
  for (size_t i = 0; i < kColumns && slot.columns[i].row_bytes; ++i) {
    slot.columns[i].row_bytes = slot.columns[i].offset = 0;
  }
  write(*found, task);
  slot.ticket = ticket;
  slot.unclaimed = ticket << 32 | rows;
  header().latest = ticket;
  header().posted.wake(worker == kAnyWorker ? 1 : INT32_MAX, bit_of(worker));
}

std::optional<size_t> TaskQueue::oldest() const {
  // A task that is posted during this search could be seen without the one before it.
  uint64_t least = latest() + 1;
  std::optional<size_t> found;
  for (size_t slot = 0; slot < header().slots; ++slot) {
    if (const uint64_t ticket = at(slot).ticket; ticket && ticket < least) least = ticket, found = slot;
  }
  return found;
}

std::optional<size_t> TaskQueue::wait(bool in_order, std::chrono::milliseconds timeout) const {
  if (fork_.inherited()) throw std::runtime_error(kForkedLoop);
  const auto finished = [&]() -> std::optional<size_t> {
    std::optional<size_t> found = oldest();
    if (found && !at(*found).result) found.reset();
    for (size_t slot = 0; !in_order && slot < header().slots; ++slot) {
      if (ticket(slot) && at(slot).result && (!found || ticket(slot) < ticket(*found))) found = slot;
    }
    return found;
  };
  const uint32_t seen = header().finished.sequence;
  if (const std::optional<size_t> slot = finished(); slot || timeout.count() == 0) return slot;
  header().finished.sleep(seen, timeout);
  return finished();
}

void TaskQueue::release(uint64_t ticket) {
  for (size_t slot = 0; slot < header().slots && !fork_.inherited(); ++slot) {
    if (at(slot).ticket == ticket) at(slot).ticket = 0;
  }
}

void TaskQueue::withdraw() {
  for (size_t number = 0; number < header().slots && !fork_.inherited(); ++number) {
    Slot& slot = at(number);
    uint64_t untouched = slot.ticket << 32 | slot.rows;
    if (slot.ticket && slot.unclaimed.compare_exchange_strong(untouched, 0)) slot.ticket = 0;
  }
}

Descriptor TaskQueue::lend(size_t slot) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return Descriptor();
  lent_pipes_.at(slot) = Descriptor(ends[0]);
  return Descriptor(ends[1]);
}

bool TaskQueue::is_lent(size_t slot) {
  pollfd hung_up{lent_pipes_[slot].get(), 0, 0};
  if (lent_pipes_[slot] && poll(&hung_up, 1, 0) == 1) lent_pipes_[slot] = Descriptor();
  return static_cast<bool>(lent_pipes_[slot]);
}

size_t TaskQueue::loans() {
  size_t count = 0;
  for (size_t slot = 0; slot < lent_pipes_.size(); ++slot) count += is_lent(slot);
  return count;
}

std::optional<std::pair<size_t, int64_t>> TaskQueue::held_by(size_t worker) const {
  const uint64_t held = progress(worker).ticket;
  for (size_t slot = 0; held && slot < header().slots; ++slot) {
    if (ticket(slot) == held) return std::pair(slot, progress(worker).row.load());
  }
  return std::nullopt;
}

void TaskQueue::stop() {
  if (fork_.inherited()) return;
  header().stopped = true;
  header().posted.wake(INT32_MAX);
}

void TaskQueue::close() {
  if (fork_.inherited() || !file_) return;
  stop();
  for (size_t slot = 0; slot < header().slots; ++slot) {
    mappings_[2 * slot] = mappings_[2 * slot + 1] = nullptr;
    if (used(slot) && !is_lent(slot)) {  // Any one mapping, also a forked child's, would keep the whole file.
      fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(start_of(slot)),
                static_cast<off_t>(header().slot_bytes));
    }
    lent_pipes_[slot] = Descriptor();
  }
  file_ = Descriptor();
}

}  // namespace pyloader
