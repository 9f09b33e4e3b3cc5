#include "workers/shared_slots.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <string>

#include "common/error.h"

namespace pyloader {
namespace {

constexpr uint64_t kMostSlotBytes = uint64_t{1} << 40, kLeastMappedBytes = 64 << 10, kAlignment = 256;

// The size of each of the file's parts. A sparse file's holes count against `ulimit -f` too.
uint64_t bytes_for_each(size_t parts) {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_FSIZE, &limit);
  return std::min<uint64_t>(kMostSlotBytes, limit.rlim_cur / parts / kLeastMappedBytes * kLeastMappedBytes);
}

StorageError file_size_error() {
  return StorageError("the memory that is shared with the workers would pass the limit on a file's size (ulimit -f)");
}

}  // namespace

void SharedSlots::Futex::sleep(uint32_t seen, std::chrono::milliseconds timeout, uint32_t bits) {
  const int64_t end = std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch() + timeout).count();
  const timespec until{end / 1'000'000'000, end % 1'000'000'000};
  ++sleepers;
  syscall(SYS_futex, &sequence, FUTEX_WAIT_BITSET, seen, &until, nullptr, bits);
  --sleepers;
}

void SharedSlots::Futex::wake(int count, uint32_t bits) {
  ++sequence;
  if (sleepers > 0) syscall(SYS_futex, &sequence, FUTEX_WAKE_BITSET, count, nullptr, nullptr, bits);
}

size_t SharedSlots::table_bytes(size_t slots, size_t workers) {
  return sizeof(Header) + slots * sizeof(Slot) + workers * sizeof(Progress);
}

SharedSlots::SharedSlots(size_t slots, size_t workers)
    : file_(or_throw(memfd_create("pyloader-workers", MFD_CLOEXEC))), mappings_(2 * slots) {
  const uint64_t slot_bytes = bytes_for_each(slots + 1);
  if (slot_bytes < table_bytes(slots, workers)) throw file_size_error();
  or_throw(ftruncate(file_.get(), static_cast<off_t>((slots + 1) * slot_bytes)));
  table_ = std::make_unique<Mapping>(file_, 0, table_bytes(slots, workers));
  header().slots = slots, header().workers = workers, header().slot_bytes = slot_bytes;
}

SharedSlots::SharedSlots(Descriptor file)
    : file_(std::move(file)), table_(std::make_unique<Mapping>(file_, 0, sizeof(Header))) {
  table_ = std::make_unique<Mapping>(file_, 0, table_bytes(header().slots, header().workers));
  mappings_.resize(2 * header().slots);
}

SharedSlots::Slot& SharedSlots::at(size_t slot) const {
  if (slot >= header().slots) throw std::out_of_range("there is no such slot");
  return reinterpret_cast<Slot*>(&header() + 1)[slot];
}

SharedSlots::Progress& SharedSlots::progress(size_t worker) const {
  if (worker >= header().workers) throw std::out_of_range("there is no such worker");
  return reinterpret_cast<Progress*>(&at(0) + header().slots)[worker];
}

const std::shared_ptr<Mapping>& SharedSlots::map(size_t slot, bool alias) {
  const uint64_t needed = std::max<uint64_t>(used(slot), kLeastMappedBytes);
  std::shared_ptr<Mapping>& mapping = mappings_[2 * slot + alias];
  if (!mapping || mapping->size < needed) {
    // With room to grow, since each page of a new mapping has to be faulted in again.
    const uint64_t step = std::bit_floor(needed) / 4;
    mapping = std::make_shared<Mapping>(file_, start_of(slot), (needed + kLeastMappedBytes) / step * step + step);
  }
  return mapping;
}

uint64_t SharedSlots::allocate(size_t slot, size_t bytes) {
  const uint64_t taken = (bytes + kAlignment - 1) / kAlignment * kAlignment;
  uint64_t offset = at(slot).used;
  do {
    if (bytes > header().slot_bytes || offset + taken > header().slot_bytes) throw file_size_error();
  } while (!at(slot).used.compare_exchange_weak(offset, offset + taken));
  return offset;
}

uint64_t SharedSlots::write(size_t slot, std::string_view bytes) {
  const uint64_t offset = allocate(slot, sizeof(Record) + bytes.size());
  Record& record = record_at(slot, offset) = {0, bytes.size()};
  std::memcpy(&record + 1, bytes.data(), bytes.size());
  return offset;
}

std::string_view SharedSlots::record(size_t slot, uint64_t offset) {
  const Record& record = record_at(slot, offset);
  return {reinterpret_cast<const char*>(&record + 1), record.size};
}

}  // namespace pyloader
