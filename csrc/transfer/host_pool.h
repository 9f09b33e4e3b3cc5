#pragma once

#include <ATen/core/Tensor.h>

#include <deque>
#include <memory>
#include <mutex>

#include "common/fork.h"

namespace pyloader {

// Allocates for host tensors, and takes the memory of large ones back when the user drops them: fresh memory costs a
// page fault for every page. It never waits for memory to come back. Tensors may outlive it.
class HostPool : public std::enable_shared_from_this<HostPool> {
 public:
  static std::shared_ptr<HostPool> create();

  static constexpr size_t kSmallestPooled = 16 << 10;

  c10::DataPtr allocate(size_t bytes);

  // Raises the limit on the idle memory that is kept for reuse to at least `bytes`.
  void keep_up_to(size_t bytes);

 private:
  struct Header;
  struct FreeBlock {
    void operator()(Header* header) const;
  };
  using Block = std::unique_ptr<Header, FreeBlock>;

  HostPool() = default;
  Block take(size_t capacity);
  static void give_back(void* data);

  const ForkWitness fork_;
  std::atomic<size_t> idle_limit_{0};
  std::mutex mutex_;        // Guards the two below.
  std::deque<Block> idle_;  // Oldest first. The newest is the likeliest to be in a cache.
  size_t idle_bytes_ = 0;
};

// A contiguous tensor around `memory`, with a resizable storage of its own.
at::Tensor host_tensor(c10::DataPtr memory, size_t bytes, at::IntArrayRef shape, at::ScalarType dtype);

}  // namespace pyloader
