#include "chunk/guarded_map.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace pyloader {
namespace {

using Slot = GuardedMap::Slot;

// A signal handler can take no lock, so the table is fixed. Only the part that has been used takes memory.
constexpr size_t kSlots = 1 << 19;
Slot slots[kSlots];
std::atomic<size_t> slots_used{0};
std::atomic<size_t> first_free{0};  // Only a hint.

Slot* take_slot() {
  for (size_t tried = 0, first = first_free; tried < kSlots; ++tried) {
    const size_t number = (first + tried) % kSlots;
    if (slots[number].taken || slots[number].taken.exchange(true)) continue;
    first_free = number + 1;
    for (size_t used = slots_used; used <= number && !slots_used.compare_exchange_weak(used, number + 1);) {
    }
    return &slots[number];
  }
  return nullptr;
}

void give_back(Slot& slot) {
  slot.taken = false;
  first_free = std::min<size_t>(first_free, &slot - slots);
}

// False unless the address lies in one of our maps.
bool put_zeros_at(uintptr_t address) {
  for (size_t number = 0, used = slots_used; number < used; ++number) {
    Slot& slot = slots[number];
    const uintptr_t begin = slot.begin, end = slot.end;
    if (!begin || address < begin || address >= end || slot.begin != begin) continue;
    slot.zeroed = true;
    // Writable, since the fault may come from writing the mark. The thread sanitizer would take mmap() for a write.
    constexpr long kProtection = PROT_READ | PROT_WRITE;
    constexpr long kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
    return syscall(SYS_mmap, begin, end - begin, kProtection, kFlags, -1L, 0L) != -1;
  }
  return false;
}

// A handler that we have displaced may itself pass signals on to the one of ours that it displaced. So that this is a
// chain and no cycle, we have a handler of our own for each that we displace. Number 0 is for the default action.
constexpr size_t kMostHandlers = 8;
struct sigaction displaced[kMostHandlers];

template <size_t kNumber>
void on_bus_error(int, siginfo_t* info, void*) {
  const int error = errno;
  const bool is_fault = info->si_code > 0;
  if (!is_fault || !put_zeros_at(reinterpret_cast<uintptr_t>(info->si_addr))) {
    sigaction(SIGBUS, &displaced[kNumber], nullptr);
    if (!is_fault) raise(SIGBUS);  // A fault comes again by itself.
  }
  errno = error;
}

constexpr std::array<void (*)(int, siginfo_t*, void*), kMostHandlers> kHandlers{
    on_bus_error<0>, on_bus_error<1>, on_bus_error<2>, on_bus_error<3>,
    on_bus_error<4>, on_bus_error<5>, on_bus_error<6>, on_bus_error<7>};

void install_handler() {
  struct sigaction current{};
  sigaction(SIGBUS, nullptr, &current);
  if (std::ranges::find(kHandlers, current.sa_sigaction) != kHandlers.end()) return;
  const auto fits = [&](const struct sigaction& one) {
    return one.sa_handler == current.sa_handler || one.sa_handler == SIG_DFL;
  };
  struct sigaction* const place =
      current.sa_handler == SIG_DFL ? displaced : std::find_if(displaced + 1, displaced + kMostHandlers - 1, fits);
  *place = current;
  struct sigaction ours{};
  ours.sa_sigaction = kHandlers[place - displaced];
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &ours, nullptr);
}

// As the engine is loaded, so that its threads do not race to be first.
[[maybe_unused]] const bool installed = (install_handler(), true);

}  // namespace

void claim_bus_errors() {
  if (slots_used.load(std::memory_order_relaxed) > 0) install_handler();
}

std::unique_ptr<GuardedMap> GuardedMap::create(int descriptor, uint64_t size, bool marked) {
  const uint64_t page = sysconf(_SC_PAGESIZE), last_page = (size - 1) / page * page;
  const uint64_t length = last_page + (marked ? 2 : 1) * page;
  Slot* const slot = take_slot();
  if (!slot) return nullptr;
  auto* const data = static_cast<uint8_t*>(mmap(nullptr, length, PROT_READ, MAP_SHARED, descriptor, 0));
  if (data == MAP_FAILED) {
    give_back(*slot);
    return nullptr;
  }
  slot->zeroed = false;
  slot->end = reinterpret_cast<uintptr_t>(data) + length;
  slot->begin = reinterpret_cast<uintptr_t>(data);
  std::unique_ptr<GuardedMap> map(new GuardedMap(*slot, data, length));
  claim_bus_errors();

  if (marked) {
    void* const copy = mmap(data + length - page, page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, descriptor,
                            static_cast<off_t>(last_page));
    if (copy == MAP_FAILED) return nullptr;
    *static_cast<volatile uint64_t*>(copy) = kMark;
    map->mark_ = static_cast<uint64_t*>(copy);
  }
  uint64_t end = size;
  while (end > last_page && data[end - 1] == 0) --end;
  if (end > last_page) map->last_nonzero_ = data + end - 1;
  return map;
}

GuardedMap::~GuardedMap() {
  slot_.begin = 0;
  munmap(data_, length_);
  give_back(slot_);
}

}  // namespace pyloader
