#include "workers/worker_slot.h"

#include <fcntl.h>
#include <pthread.h>

#include <csignal>
#include <thread>

namespace pyloader {
namespace {

constexpr uint64_t kNoRoom = UINT64_MAX;

}  // namespace

WorkerSlot::WorkerSlot(int descriptor, int32_t worker)
    : SharedSlots(Descriptor(or_throw(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)))), worker_(worker) {}

// PR_SET_PDEATHSIG will not do: its signal also comes when the forking thread ends, and never under a fork server.
void WorkerSlot::die_with_parent() const {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread([file = file_.get()] {
    flock lock{};
    lock.l_type = F_RDLCK;
    while (fcntl(file, F_SETLKW, &lock) != 0) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    kill(getpid(), SIGKILL);
  }).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

std::optional<uint32_t> WorkerSlot::take_row(Slot& slot, uint64_t ticket) {
  uint64_t word = slot.unclaimed;
  while (static_cast<uint32_t>(word) && word >> 32 == static_cast<uint32_t>(ticket)) {
    if (slot.unclaimed.compare_exchange_weak(word, word - 1)) return slot.rows - static_cast<uint32_t>(word);
  }
  return std::nullopt;
}

std::optional<uint32_t> WorkerSlot::claim(bool eager, uint32_t least_rows, std::chrono::milliseconds timeout) {
  while (!stopped()) {
    const uint32_t seen = header().posted.sequence;
    const uint64_t latest = header().latest;  // A task that is posted later could be seen without the one before it.
    std::pair<bool, uint64_t> best{true, UINT64_MAX};
    for (size_t number = 0; number < header().slots; ++number) {
      const Slot& slot = at(number);
      const uint64_t ticket = slot.ticket;
      const auto left = static_cast<uint32_t>(slot.unclaimed);
      if (!ticket || ticket > latest || !left || (slot.worker != kAnyWorker && slot.worker != worker_)) continue;
      const bool begun = left < slot.rows;
      if (const std::pair rank{begun && !eager, ticket}; (!begun || left >= least_rows) && rank < best) {
        best = rank, slot_ = number;
      }
    }
    if (best.second == UINT64_MAX) {
      header().posted.sleep(seen, timeout, bit_of(worker_));
      break;
    }
    if (const std::optional<uint32_t> claimed = take_row(at(slot_), best.second)) {
      row() = -1, progress(worker_).ticket = best.second;
      returned_.clear();
      if (rows() > 1) header().posted.wake(1);  // The parent wakes one worker, and each wakes the next.
      return claimed;
    }
  }
  return std::nullopt;
}

std::optional<uint32_t> WorkerSlot::next_row() {
  return stopped() ? std::nullopt : take_row(at(slot_), at(slot_).ticket);
}

std::optional<uint64_t> WorkerSlot::column(size_t number, uint64_t row_bytes, uint64_t rows) {
  if (number >= kColumns || row_bytes == 0 || row_bytes > header().slot_bytes / (rows + 1)) return std::nullopt;
  auto& column = at(slot_).columns[number];
  uint64_t agreed = 0;
  if (column.row_bytes.compare_exchange_strong(agreed, row_bytes)) {
    try {
      column.offset = allocate(row_bytes * rows);
    } catch (const StorageError&) {
      column.offset = kNoRoom;
    }
  } else if (agreed != row_bytes) {
    return std::nullopt;
  }
  while (!column.offset) std::this_thread::yield();
  return column.offset == kNoRoom ? std::nullopt : std::optional(column.offset.load());
}

const std::shared_ptr<Mapping>& WorkerSlot::memory() {
  const std::shared_ptr<Mapping>& mapping = map(slot_);
  if (returned_.empty() || returned_.back() != mapping) returned_.push_back(mapping);
  return mapping;
}

std::optional<uint64_t> WorkerSlot::offset_of(const void* data) const {
  for (const std::shared_ptr<Mapping>& mapping : returned_) {
    const uint64_t offset = reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(mapping->data);
    if (offset < mapping->size) return offset;
  }
  return std::nullopt;
}

bool WorkerSlot::deposit(uint32_t rows, std::string_view part) {
  Slot& slot = at(slot_);
  const uint32_t all = slot.rows;  // Once these are counted, the slot may pass to another task.
  const uint64_t offset = write(slot_, part);
  record_at(slot_, offset).previous = slot.last_part.exchange(offset);
  if ((slot.deposited += rows) == all) return true;
  progress(worker_).ticket = 0;
  return false;
}

std::vector<std::string_view> WorkerSlot::parts() {
  std::vector<std::string_view> parts;
  for (uint64_t offset = at(slot_).last_part; offset; offset = record_at(slot_, offset).previous) {
    parts.push_back(record(slot_, offset));
  }
  return parts;
}

void WorkerSlot::finish(std::string_view result) {
  at(slot_).result = write(slot_, result);
  progress(worker_).ticket = 0;
  header().finished.wake(INT32_MAX);
}

}  // namespace pyloader
