#include "transfer/host_pool.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>

#include <bit>
#include <thread>

#include "common/buffer.h"

namespace pyloader {
namespace {

constexpr size_t kAlignment = 64, kMostIdleBlocks = 1024;

// Four sizes for each doubling, so that batches of varying size can share blocks.
size_t size_class(size_t bytes) {
  const size_t step = std::bit_floor(bytes) / 4;
  return (bytes + step - 1) / step * step;
}

}  // namespace

// Lies just before a block's data.
struct alignas(kAlignment) HostPool::Header {
  std::weak_ptr<HostPool> pool;
  size_t capacity;
  std::thread::id filler = std::this_thread::get_id();
};

void HostPool::FreeBlock::operator()(Header* header) const {
  header->~Header();
  std::free(header);
}

std::shared_ptr<HostPool> HostPool::create() {
  return {new HostPool, [](HostPool* pool) {
            if (!pool->fork_.inherited()) delete pool;
          }};
}

void HostPool::keep_up_to(size_t bytes) {
  if (bytes > idle_limit_.load(std::memory_order_relaxed)) idle_limit_.store(bytes, std::memory_order_relaxed);
}

HostPool::Block HostPool::take(size_t capacity) {
  if (!fork_.inherited()) {
    std::lock_guard lock(mutex_);
    // Prefer the latest block that this thread filled. Another thread's would have to come from that core's cache.
    auto found = idle_.end();
    for (auto at = idle_.end(); at != idle_.begin();) {
      if ((*--at)->capacity != capacity) continue;
      const bool own = (*at)->filler == std::this_thread::get_id();
      if (own || found == idle_.end()) found = at;
      if (own) break;
    }
    if (found != idle_.end()) {
      Block block = std::move(*found);
      idle_.erase(found);
      idle_bytes_ -= capacity;
      block->filler = std::this_thread::get_id();
      return block;
    }
  }
  void* memory = std::aligned_alloc(kAlignment, sizeof(Header) + capacity);
  if (!memory) throw OutOfMemory(capacity);
  prefer_huge_pages(memory, capacity);
  return Block(new (memory) Header{weak_from_this(), capacity});
}

void HostPool::give_back(void* data) {
  Block block(static_cast<Header*>(data) - 1);
  const std::shared_ptr<HostPool> pool = block->pool.lock();
  if (!pool || pool->fork_.inherited()) return;
  std::lock_guard lock(pool->mutex_);
  pool->idle_bytes_ += block->capacity;
  pool->idle_.push_back(std::move(block));
  while (pool->idle_bytes_ > pool->idle_limit_.load(std::memory_order_relaxed) ||
         pool->idle_.size() > kMostIdleBlocks) {
    pool->idle_bytes_ -= pool->idle_.front()->capacity;
    pool->idle_.pop_front();
  }
}

c10::DataPtr HostPool::allocate(size_t bytes) {
  if (bytes < kSmallestPooled) return c10::GetCPUAllocator()->allocate(bytes);
  void* data = take(size_class(bytes)).release() + 1;
  return {data, data, &give_back, c10::kCPU};
}

at::Tensor host_tensor(c10::DataPtr memory, size_t bytes, at::IntArrayRef shape, at::ScalarType dtype) {
  // Batches are ordinary tensors whichever thread makes them, also one that is in inference mode.
  std::optional<c10::InferenceMode> ordinary;
  if (c10::InferenceMode::is_enabled()) ordinary.emplace(false);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(memory), c10::GetCPUAllocator(),
                   /*resizable=*/true),
      c10::DispatchKeySet(c10::DispatchKey::CPU), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}

}  // namespace pyloader
