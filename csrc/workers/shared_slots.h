// The memory that a process shares with its worker processes: one sparse file with no name, which holds a table of
// slots, and then each slot's bytes. A slot carries one batch at a time: first its task, and then its result.
//
// No lock guards the table, since any worker may be killed at any point.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "workers/mapping.h"

namespace pyloader {

class SharedSlots {
 public:
  static constexpr int32_t kAnyWorker = -1;
  static constexpr size_t kColumns = 32;

  // Maps the bytes that the slot uses so far. An `alias` is a second mapping of the same bytes, at other addresses.
  const std::shared_ptr<Mapping>& map(size_t slot, bool alias = false);
  size_t used(size_t slot) const { return at(slot).used; }
  uint64_t ticket(size_t slot) const { return at(slot).ticket; }
  std::string_view task(size_t slot) { return record(slot, 0); }

 protected:
  // A condition variable that works across processes. `wake` reaches only the sleepers whose `bits` overlap its own.
  struct Futex {
    std::atomic<uint32_t> sequence, sleepers;

    // Returns at once if wake() was called since `seen` was read from `sequence`.
    void sleep(uint32_t seen, std::chrono::milliseconds timeout, uint32_t bits = ~0u);
    void wake(int count, uint32_t bits = ~0u);
  };

  struct alignas(64) Header {
    uint64_t slots, workers, slot_bytes;
    std::atomic<uint64_t> latest;  // The last ticket that was posted. Tickets start at 1, and only grow.
    std::atomic<bool> stopped;
    Futex posted, finished;
  };

  struct alignas(64) Slot {
    std::atomic<uint64_t> ticket;     // 0 while the slot is free.
    std::atomic<uint64_t> unclaimed;  // Rows left. The high half has the ticket's low half, so a late claim fails.
    std::atomic<int32_t> worker;
    std::atomic<uint32_t> rows, deposited;
    std::atomic<uint64_t> used, last_part, result;  // The last two are offsets of records, or 0.
    struct {
      std::atomic<uint64_t> row_bytes, offset;
    } columns[kColumns];
  };

  // The task and the row that a worker is on.
  struct alignas(64) Progress {
    std::atomic<uint64_t> ticket;
    std::atomic<int64_t> row;
  };

  // The header of a task, a part or a result in a slot's memory. `size` bytes follow it.
  struct Record {
    uint64_t previous, size;
  };

  SharedSlots(size_t slots, size_t workers);
  explicit SharedSlots(Descriptor file);

  Header& header() const { return *reinterpret_cast<Header*>(table_->data); }
  Slot& at(size_t slot) const;
  Progress& progress(size_t worker) const;
  static uint32_t bit_of(int32_t worker) { return worker == kAnyWorker ? ~0u : 1u << worker % 32; }

  uint64_t allocate(size_t slot, size_t bytes);
  uint64_t write(size_t slot, std::string_view bytes);
  Record& record_at(size_t slot, uint64_t offset) { return *reinterpret_cast<Record*>(map(slot)->data + offset); }
  std::string_view record(size_t slot, uint64_t offset);
  uint64_t start_of(size_t slot) const { return (slot + 1) * header().slot_bytes; }

  Descriptor file_;
  std::unique_ptr<Mapping> table_;
  std::vector<std::shared_ptr<Mapping>> mappings_;  // This process's mappings: two for each slot.

 private:
  static size_t table_bytes(size_t slots, size_t workers);
};

}  // namespace pyloader
