// A simulated CUDA runtime that reports stream races. Preloaded, it lets the CUDA build of torch
// run its real allocators, streams and events on a machine with no GPU. See docs/contributing.md.
// This file has the controls for tests, the devices, the streams and the events.

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

#include "model.h"

using namespace simulated;

namespace {

struct Event {
  bool sleeping;
  Point point = {};
};

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

int devices() {
  const char* const told = std::getenv("SIMCUDA_DEVICES");
  return told ? std::clamp(std::atoi(told), 1, kMostDevices) : kMostDevices;
}

cudaError_t refuse_kernel() {
  std::fprintf(stderr, "simcuda: kernels cannot run here; only copies and memset can\n");
  return last_error = cudaErrorNotSupported;
}

}  // namespace

extern "C" {

// Controls.

long simcuda_counter(const char* name) {
  std::lock_guard lock(state.mutex);
  return state.counters[name];
}
int simcuda_lag(int milliseconds) { return lag_ms.exchange(milliseconds); }
void simcuda_capture(int on) { capturing = on; }
// Stands in for a kernel that takes this long.
void simcuda_stall(cudaStream_t handle, long microseconds) {
  std::lock_guard lock(state.mutex);
  Clock::time_point& due = stream_of(handle)->end.due;
  due = std::max(due, Clock::now()) + std::chrono::microseconds(microseconds);
}

// Devices and errors.

cudaError_t cudaGetDeviceCount(int* count) {
  *count = devices();
  return start();
}
cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return start();
}
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= devices()) return last_error = cudaErrorInvalidDevice;
  current_device = device;
  return call_in_context(Kind::kPlain, [](Lock&) {});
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
  return call_in_context(Kind::kUnsafe, [](Lock& lock) { wait_for(end_of_device(), lock); });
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
  *count = devices();
  return 0;
}
int cuInit(unsigned) { return 0; }
int cuCtxGetCurrent(void** context) {
  *context = &state;
  return 0;
}
int cuDeviceGet(int* device, int index) {
  *device = index;
  return 0;
}
int cuDeviceGetAttribute(int* value, int, int) {
  *value = 0;
  return 0;
}
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = owner == getpid() && simcuda_counter(("context_" + std::to_string(device)).c_str());
  return 0;
}

// Streams and events.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int) {
  return call_in_context(Kind::kPlain, [&](Lock&) { stream_of(*handle = reinterpret_cast<cudaStream_t>(new Stream)); });
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(handle, status);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return start();
}
cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return call_in_context(Kind::kUnsafe, [&](Lock& lock) { wait_for(stream_of(handle)->end, lock); });
}
cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return call(Kind::kUnsafe, [&](Lock&) { return poll(stream_of(handle)->end); });
}
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  return call_in_context(Kind::kPlain, [&](Lock&) { order_after(stream_of(handle)->end, event_of(event).point); });
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call_in_context(Kind::kPlain, [&](Lock&) {
    state.counters["events"]++;
    *event = reinterpret_cast<cudaEvent_t>(new Event{(flags & cudaEventBlockingSync) != 0});
  });
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call_in_context(Kind::kPlain, [&](Lock&) {
    state.counters["events"]--;
    delete &event_of(event);
  });
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return call_in_context(Kind::kPlain, [&](Lock&) {
    event_of(event).point = stream_of(handle)->end;
    event_of(event).point.touched = Clock::now();
  });
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) {
  return cudaEventRecord(event, handle);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call(Kind::kUnsafe, [&](Lock&) { return poll(event_of(event).point); });
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call(Kind::kUnsafe, [&](Lock& lock) {
    wait_for(event_of(event).point, lock, event_of(event).sleeping);
    return cudaSuccess;
  });
}

}  // extern "C"
