// The simulated runtime's memory: pinned, on the device in each of torch's three ways, and the copies between them.

#include <sys/mman.h>

#include <cstring>
#include <string_view>
#include <vector>

#include "model.h"

using namespace simulated;

namespace {

using Blocks = std::map<const char*, size_t>;

// A block of the pool behind cudaMallocAsync that has been freed.
struct Freed {
  void* pointer;
  Stream* stream;
  Point point;
};

struct Memory {
  Blocks device, pinned;
  std::vector<Freed> freed;
  std::set<Stream*> copy_streams;
  uint64_t pool_reserved = 0, pool_used = 0;
};

Memory& memory = *new Memory;

size_t block_size(const Blocks& blocks, const void* pointer) {
  auto next = blocks.upper_bound(static_cast<const char*>(pointer));
  if (next == blocks.begin()) return 0;
  auto [begin, size] = *--next;
  return pointer < begin + size ? size : 0;
}

// A device address is unreadable to the host; its bytes lie one block length further on.
char* bytes_at(const void* pointer) {
  return const_cast<char*>(static_cast<const char*>(pointer)) + block_size(memory.device, pointer);
}

void* map_pages(size_t size) {
  return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

size_t whole_pages(size_t size) { return (size / 4096 + 1) * 4096; }

void finish_all() {
  for (auto [stream, device] : state.device_of_stream) finish(stream->end);
}

void* allocate(size_t size) {
  size = whole_pages(size);
  void* const pointer = map_pages(2 * size);
  mprotect(pointer, size, PROT_NONE);
  memory.device[static_cast<char*>(pointer)] = size;
  return pointer;
}

void release(void* pointer) {
  finish_all();
  munmap(pointer, 2 * block_size(memory.device, pointer));
  memory.device.erase(static_cast<char*>(pointer));
}

void pin(void* pointer, size_t size) {
  memory.pinned[static_cast<char*>(pointer)] = size;
  long& peak = state.counters["pinned_peak"];
  peak = std::max(peak, state.counters["pinned_bytes"] += size);
}

size_t unpin(void* pointer) {
  finish_all();
  const size_t size = block_size(memory.pinned, pointer);
  memory.pinned.erase(static_cast<char*>(pointer));
  state.counters["pinned_bytes"] -= size;
  return size;
}

void copy(void* target, const void* source, size_t size, Stream* stream, Lock& lock) {
  char *to = bytes_at(target), *from = bytes_at(source);
  const Range reads{static_cast<const char*>(source), size}, writes{static_cast<char*>(target), size};
  if (from != source) {
    enqueue(stream, reads, writes, [=] { std::memcpy(to, from, size); });
    if (to == target && !block_size(memory.pinned, target)) wait_for(stream->end, lock);
    return;
  }
  const bool pinned = block_size(memory.pinned, source);
  state.counters[pinned ? "pinned_copies" : "pageable_copies"]++;
  if (stream == &state.default_streams[current_device]) state.counters["default_stream_copies"]++;
  if (memory.copy_streams.insert(stream).second) state.counters["copy_streams"]++;
  enqueue(stream, reads, writes, [=, issued = std::string(from, size)] {
    if (pinned && issued != std::string_view(from, size))
      report("refill", "pinned memory changed while its copy was in flight");
    std::memcpy(to, pinned ? from : issued.data(), size);
  });
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return call_in_context(Kind::kUnsafe, [&](Lock&) { *pointer = allocate(size); });
}
cudaError_t cudaFree(void* pointer) {
  return call_in_context(Kind::kUnsafe, [&](Lock&) {
    if (pointer) release(pointer);
  });
}

// Expandable segments. A reserved range has all its memory from the start.

int cuMemAddressReserve(void** pointer, size_t size, size_t, void*, unsigned long long) {
  return cudaMalloc(pointer, size);
}
int cuMemAddressFree(void* pointer, size_t) { return cudaFree(pointer); }
int cuMemGetAllocationGranularity(size_t* bytes, const void*, int) {
  *bytes = size_t{2} << 20;
  return 0;
}
int cuMemCreate(unsigned long long* handle, size_t, const void*, unsigned long long) {
  return call_in_context(Kind::kUnsafe, [&](Lock&) { *handle = 1; });
}
int cuMemMap() { return 0; }
int cuMemSetAccess() { return 0; }
int cuMemUnmap() { return 0; }
int cuMemRelease() { return 0; }

// The stream-ordered pool. A freed block serves its own stream at once, and others when that has got there.

cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t handle) {
  return call_in_context(Kind::kUnsafe, [&](Lock&) {
    const auto found = std::ranges::find_if(memory.freed, [&](const Freed& block) {
      return block_size(memory.device, block.pointer) == whole_pages(size) &&
             (block.stream == stream_of(handle) || poll(block.point) == cudaSuccess);
    });
    memory.pool_used += whole_pages(size);
    if (found == memory.freed.end()) {
      *pointer = allocate(size);
      memory.pool_reserved += whole_pages(size);
    } else {
      *pointer = found->pointer;
      memory.freed.erase(found);
    }
  });
}
cudaError_t cudaFreeAsync(void* pointer, cudaStream_t handle) {
  return call_in_context(Kind::kPlain, [&](Lock&) {
    memory.freed.push_back({pointer, stream_of(handle), stream_of(handle)->end});
    memory.freed.back().point.touched = Clock::now();
    memory.pool_used -= block_size(memory.device, pointer);
  });
}
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) {
  return call_in_context(Kind::kUnsafe, [](Lock&) {
    for (const Freed& block : std::exchange(memory.freed, {})) release(block.pointer);
    memory.pool_reserved = memory.pool_used;
  });
}
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int) {
  *pool = reinterpret_cast<cudaMemPool_t>(&memory);
  return cudaSuccess;
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t, cudaMemPoolAttr name, void* value) {
  return call(Kind::kPlain, [&](Lock&) {
    const bool reserved = name == cudaMemPoolAttrReservedMemCurrent || name == cudaMemPoolAttrReservedMemHigh;
    *static_cast<uint64_t*>(value) = reserved ? memory.pool_reserved : memory.pool_used;
    return cudaSuccess;
  });
}
cudaError_t cudaDeviceGetGraphMemAttribute(int, cudaGraphMemAttributeType, void* value) {
  *static_cast<uint64_t*>(value) = 0;
  return cudaSuccess;
}

// Pinned memory, and copies.

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return call_in_context(Kind::kUnsafe, [&](Lock&) { pin(*pointer = map_pages(size), size); });
}
cudaError_t cudaFreeHost(void* pointer) {
  return call_in_context(Kind::kUnsafe, [&](Lock&) { munmap(pointer, unpin(pointer)); });
}
cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  return call_in_context(Kind::kUnsafe, [&](Lock&) { pin(pointer, size); });
}
cudaError_t cudaHostUnregister(void* pointer) {
  return call_in_context(Kind::kUnsafe, [&](Lock&) { unpin(pointer); });
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return call(Kind::kPlain, [&](Lock&) {
    *attributes = {};
    if (block_size(memory.pinned, pointer)) attributes->type = cudaMemoryTypeHost;
    if (block_size(memory.device, pointer)) attributes->type = cudaMemoryTypeDevice;
    return cudaSuccess;
  });
}
cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t handle) {
  return call_in_context(Kind::kPlain, [&](Lock&) {
    enqueue(stream_of(handle), {}, {static_cast<char*>(target), size},
            [=, to = bytes_at(target)] { std::memset(to, value, size); });
  });
}
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind, cudaStream_t handle) {
  return call_in_context(Kind::kPlain, [&](Lock& lock) { copy(target, source, size, stream_of(handle), lock); });
}

}  // extern "C"
