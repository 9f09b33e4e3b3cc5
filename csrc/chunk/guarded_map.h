// A map of a file that another program may cut short. Nothing here takes a lock, so a forked child can go on using it.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace pyloader {

// Reading past the end of a mapped file raises SIGBUS. Our handler then puts zeros in the place of the whole map, so
// the reader goes on, and must ask is_intact() before it trusts what it has read.
//
// Saving a file again cuts it to nothing and then fills it, which raises no signal. So the file's last page is mapped a
// second time, privately, and marked. Cutting a file drops even private copies of its pages, and the mark with them.
class GuardedMap {
 public:
  // Null if the system refuses. `size` must be above 0. The marked page takes a second map, and so is optional.
  static std::unique_ptr<GuardedMap> create(int descriptor, uint64_t size, bool marked);
  GuardedMap(const GuardedMap&) = delete;
  ~GuardedMap();

  const uint8_t* data() const { return data_; }
  bool is_marked() const { return mark_ != &kMark; }

  // False once the file has lost bytes. It makes no system call.
  bool is_intact() const {
    return *mark_ == kMark && *last_nonzero_ != 0 && !slot_.zeroed.load(std::memory_order_acquire);
  }

  // What the signal handler knows of a map.
  struct Slot {
    std::atomic<bool> taken, zeroed;
    std::atomic<uintptr_t> begin, end;
  };

 private:
  static constexpr uint64_t kMark = 0x9d5c3b71e4a8f627;
  static constexpr uint8_t kNonzero = 1;

  GuardedMap(Slot& slot, uint8_t* data, uint64_t length) : slot_(slot), data_(data), length_(length) {}

  Slot& slot_;
  const volatile uint64_t* mark_ = &kMark;
  // In the last page. A cut within that page keeps the mark, and turns the rest of the page into zeros.
  const volatile uint8_t* last_nonzero_ = &kNonzero;
  uint8_t* data_;
  uint64_t length_;
};

// Puts our handler of SIGBUS first again, if there are maps and another has taken its place, as faulthandler's and that
// of torch's workers do. Every signal that is not from one of our maps still reaches that other handler.
void claim_bus_errors();

}  // namespace pyloader
