// A simulated CUDA runtime that reports stream races. Preloaded, it lets the CUDA build of torch
// run its real allocators, streams and events on a machine with no GPU. See docs/contributing.md.

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <utility>

namespace {

using Clock = std::chrono::steady_clock;
constexpr int kDevices = 2;
constexpr auto kLatency = std::chrono::milliseconds(5);  // How long a query sees work as unfinished.

struct Stream;
using Progress = std::map<Stream*, uint64_t>;  // For each stream, how many of its operations.

struct Range {
  const char* begin = nullptr;
  size_t size = 0;
  bool overlaps(const Range& other) const {
    return size && other.size && begin < other.begin + other.size && other.begin < begin + size;
  }
};

struct Operation {
  uint64_t number;
  Progress after;
  Range reads, writes;
  std::function<void()> run;
};

struct Stream {
  Progress ordered_after;
  std::deque<Operation> pending;
  Clock::time_point last_use;
};

struct Event {
  Progress ordered_after;
  Clock::time_point recorded;
};

struct State {
  std::mutex mutex;
  Stream default_streams[kDevices];
  std::map<Stream*, int> device_of_stream;
  std::set<Stream*> copy_streams;
  std::map<const char*, size_t> device_blocks, pinned_blocks;
  std::map<std::string, long> counters;
};

State& state = *new State;  // Never destroyed: torch calls in during exit.
thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

// Held by every call that, in CUDA, would create a context on the current device.
struct Call {
  std::lock_guard<std::mutex> lock{state.mutex};
  Call() { state.counters["context_" + std::to_string(current_device)] = 1; }
};

void report(const char* kind, const char* message) {
  if (state.counters[kind]++ == 0) std::fprintf(stderr, "simcuda: %s\n", message);
  state.counters["violations"]++;
}

size_t block_size(const std::map<const char*, size_t>& blocks, const void* pointer) {
  auto next = blocks.upper_bound(static_cast<const char*>(pointer));
  if (next == blocks.begin()) return 0;
  auto [begin, size] = *--next;
  return pointer < begin + size ? size : 0;
}

// A device address is unreadable to the host; its bytes lie one block length further on.
char* bytes_at(const void* pointer) {
  return const_cast<char*>(static_cast<const char*>(pointer)) + block_size(state.device_blocks, pointer);
}

Stream* stream_of(cudaStream_t handle) {
  if (!handle || handle == cudaStreamLegacy)
    handle = reinterpret_cast<cudaStream_t>(&state.default_streams[current_device]);
  auto* stream = reinterpret_cast<Stream*>(handle);
  state.device_of_stream.emplace(stream, current_device);
  return stream;
}

// Work runs as late as it can: only when the host learns that it has finished.
void finish(const Progress& progress) {
  for (auto [stream, count] : progress) {
    while (!stream->pending.empty() && stream->pending.front().number <= count) {
      Operation operation = std::move(stream->pending.front());
      stream->pending.pop_front();
      finish(operation.after);
      operation.run();
    }
  }
}

void finish_all() {
  for (auto [stream, device] : state.device_of_stream) finish(stream->ordered_after);
}

cudaError_t poll(const Progress& progress, Clock::time_point since) {
  if (Clock::now() - since >= kLatency) finish(progress);
  for (auto [stream, count] : progress) {
    if (!stream->pending.empty() && stream->pending.front().number <= count) return cudaErrorNotReady;
  }
  return cudaSuccess;
}

void enqueue(Stream* stream, Range reads, Range writes, std::function<void()> run) {
  for (auto [other, device] : state.device_of_stream) {
    if (other->pending.empty()) continue;
    const uint64_t ordered = stream->ordered_after[other];
    for (const Operation& earlier : other->pending) {
      if (earlier.number <= ordered) continue;
      if (reads.overlaps(earlier.writes))
        report("read_before_write", "a stream reads memory that another may not have written yet");
      if (writes.overlaps(earlier.reads) || writes.overlaps(earlier.writes))
        report("overwrite", "a stream overwrites memory that another may still be using");
    }
  }
  Progress after = stream->ordered_after;
  stream->pending.push_back({++stream->ordered_after[stream], std::move(after), reads, writes, std::move(run)});
  stream->last_use = Clock::now();
}

void count_wait() {
  if (gettid() == getpid()) state.counters["main_thread_waits"]++;
}

cudaError_t pin(void* pointer, size_t size) {
  state.pinned_blocks[static_cast<char*>(pointer)] = size;
  long& peak = state.counters["pinned_peak"];
  peak = std::max(peak, state.counters["pinned_bytes"] += size);
  return cudaSuccess;
}

size_t unpin(void* pointer) {
  finish_all();
  const size_t size = block_size(state.pinned_blocks, pointer);
  state.pinned_blocks.erase(static_cast<char*>(pointer));
  state.counters["pinned_bytes"] -= size;
  return size;
}

void* map_pages(size_t size) { return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }
size_t whole_pages(size_t size) { return (size / 4096 + 1) * 4096; }

cudaError_t refuse_kernel() {
  std::fprintf(stderr, "simcuda: kernels cannot run here; only copies and memset can\n");
  return last_error = cudaErrorNotSupported;
}

}  // namespace

extern "C" {

long simcuda_counter(const char* name) {
  std::lock_guard lock(state.mutex);
  return state.counters[name];
}

// Devices and errors.

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kDevices;
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return last_error = cudaErrorInvalidDevice;
  current_device = device;
  Call call;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, "simulated");
  properties->major = 9;
  properties->totalGlobalMem = size_t{8} << 30;
  properties->multiProcessorCount = 1;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = size_t{8} << 30;
  return cudaSuccess;
}
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaDeviceSynchronize() {
  Call call;
  count_wait();
  for (auto [stream, device] : state.device_of_stream) {
    if (device == current_device) finish(stream->ordered_after);
  }
  return cudaSuccess;
}
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return refuse_kernel(); }
cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t) { return refuse_kernel(); }

// What torch asks of the driver and of NVML. It insists that some entry points exist which it calls
// only for features that are not simulated.

int simcuda_unsupported() { return cudaErrorNotSupported; }
#define UNSUPPORTED(name) int name() __attribute__((alias("simcuda_unsupported")))
UNSUPPORTED(nvmlDeviceGetHandleByPciBusId_v2);
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType);
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2);
UNSUPPORTED(nvmlDeviceGetComputeRunningProcesses);
UNSUPPORTED(nvmlSystemGetCudaDriverVersion_v2);

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  if (!(*function = dlsym(RTLD_DEFAULT, name))) *function = reinterpret_cast<void*>(simcuda_unsupported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(int* count) {
  *count = kDevices;
  return 0;
}
int cuInit(unsigned) { return 0; }
int cuCtxGetCurrent(void** context) {
  *context = &state;
  return 0;
}
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = simcuda_counter(("context_" + std::to_string(device)).c_str());
  return 0;
}

// Streams and events.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int) {
  Call call;
  stream_of(*handle = reinterpret_cast<cudaStream_t>(new Stream));
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(handle, status);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Call call;
  count_wait();
  finish(stream_of(handle)->ordered_after);
  return cudaSuccess;
}
cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Call call;
  return poll(stream_of(handle)->ordered_after, stream_of(handle)->last_use);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  Call call;
  Progress& progress = stream_of(handle)->ordered_after;
  for (auto [stream, count] : reinterpret_cast<Event*>(event)->ordered_after)
    progress[stream] = std::max(progress[stream], count);
  return cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  Call call;
  state.counters["events"]++;
  *event = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  Call call;
  state.counters["events"]--;
  delete reinterpret_cast<Event*>(event);
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Call call;
  *reinterpret_cast<Event*>(event) = {stream_of(handle)->ordered_after, Clock::now()};
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) {
  return cudaEventRecord(event, handle);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  std::lock_guard lock(state.mutex);
  return poll(reinterpret_cast<Event*>(event)->ordered_after, reinterpret_cast<Event*>(event)->recorded);
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  std::lock_guard lock(state.mutex);
  count_wait();
  finish(reinterpret_cast<Event*>(event)->ordered_after);
  return cudaSuccess;
}

// Memory.

cudaError_t cudaMalloc(void** pointer, size_t size) {
  Call call;
  size = whole_pages(size);
  mprotect(*pointer = map_pages(2 * size), size, PROT_NONE);
  state.device_blocks[static_cast<char*>(*pointer)] = size;
  return cudaSuccess;
}
cudaError_t cudaFree(void* pointer) {
  Call call;
  if (!pointer) return cudaSuccess;
  finish_all();
  munmap(pointer, 2 * block_size(state.device_blocks, pointer));
  state.device_blocks.erase(static_cast<char*>(pointer));
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  Call call;
  return pin(*pointer = map_pages(size), size);
}
cudaError_t cudaFreeHost(void* pointer) {
  Call call;
  munmap(pointer, unpin(pointer));
  return cudaSuccess;
}
cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  Call call;
  return pin(pointer, size);
}
cudaError_t cudaHostUnregister(void* pointer) {
  Call call;
  unpin(pointer);
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  std::lock_guard lock(state.mutex);
  *attributes = {};
  if (block_size(state.pinned_blocks, pointer)) attributes->type = cudaMemoryTypeHost;
  if (block_size(state.device_blocks, pointer)) attributes->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}
cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t handle) {
  Call call;
  enqueue(stream_of(handle), {}, {static_cast<char*>(target), size},
          [=, to = bytes_at(target)] { std::memset(to, value, size); });
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind, cudaStream_t handle) {
  Call call;
  Stream* stream = stream_of(handle);
  char *to = bytes_at(target), *from = bytes_at(source);
  const Range reads{static_cast<const char*>(source), size}, writes{static_cast<char*>(target), size};
  if (from != source) {
    enqueue(stream, reads, writes, [=] { std::memcpy(to, from, size); });
    if (to == target && !block_size(state.pinned_blocks, target)) finish(stream->ordered_after);
    return cudaSuccess;
  }
  const bool pinned = block_size(state.pinned_blocks, source);
  state.counters[pinned ? "pinned_copies" : "pageable_copies"]++;
  if (stream == &state.default_streams[current_device]) state.counters["default_stream_copies"]++;
  if (state.copy_streams.insert(stream).second) state.counters["copy_streams"]++;
  enqueue(stream, reads, writes, [=, issued = std::string(from, size)] {
    if (pinned && issued != std::string_view(from, size))
      report("refill", "pinned memory changed while its copy was in flight");
    std::memcpy(to, pinned ? from : issued.data(), size);
  });
  return cudaSuccess;
}

}  // extern "C"
