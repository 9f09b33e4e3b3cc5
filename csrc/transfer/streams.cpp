#include "transfer/streams.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <unordered_map>

namespace pyloader {
namespace {

using Backend = c10::impl::VirtualGuardImpl;

// Two things that torch's interface to devices lacks are found in the CUDA runtime, whose symbols torch makes global.
// So we need no CUDA library or header to build.
constexpr int kRelaxedMode = 2;               // cudaStreamCaptureModeRelaxed
constexpr unsigned kSleepingUntimed = 1 | 2;  // cudaEventBlockingSync | cudaEventDisableTiming

int exchange_capture_mode(c10::DeviceType type, int mode) {
  static const auto exchange =
      reinterpret_cast<int (*)(int*)>(dlsym(RTLD_DEFAULT, "cudaThreadExchangeStreamCaptureMode"));
  if (exchange && type == c10::kCUDA) exchange(&mode);
  return mode;
}

// Waiting for torch's own kind of event spins on a core. If this returns null, torch makes its own kind.
void* sleeping_event(c10::DeviceType type) {
  static const auto create =
      reinterpret_cast<int (*)(void**, unsigned)>(dlsym(RTLD_DEFAULT, "cudaEventCreateWithFlags"));
  void* event = nullptr;
  return create && type == c10::kCUDA && create(&event, kSleepingUntimed) == 0 ? event : nullptr;
}

}  // namespace

RelaxedCapture::RelaxedCapture(c10::DeviceType type)
    : type_(type), before_(exchange_capture_mode(type, kRelaxedMode)) {}

RelaxedCapture::~RelaxedCapture() { exchange_capture_mode(type_, before_); }

void enter_thread(c10::Stream stream) {
  const Backend backend(stream.device_type());
  backend.setDevice(stream.device());
  backend.exchangeStream(stream);
  exchange_capture_mode(stream.device_type(), kRelaxedMode);
}

c10::Stream current_stream(c10::Device device) { return Backend(device.type()).getStream(device); }

PerDevice& PerDevice::of(c10::Device device) {
  static std::mutex mutex;
  static auto& all = *new std::unordered_map<c10::Device, PerDevice*>;
  std::lock_guard lock(mutex);
  PerDevice*& per_device = all[device];
  if (!per_device) {
    OnDevice on(device);
    // torch hands out pooled streams in turn. Few others draw from the high-priority pool, so ours is seldom shared.
    per_device = new PerDevice{Backend(device.type()).getStreamFromGlobalPool(device, true)};
  }
  return *per_device;
}

StreamEvent::StreamEvent(c10::Stream stream) : device_(stream.device()) {
  OnDevice on(device_);
  event_ = sleeping_event(device_.type());
  Backend(device_.type()).record(&event_, stream, device_.index(), c10::EventFlag::PYTORCH_DEFAULT);
}

StreamEvent::~StreamEvent() {
  if (fork_.inherited()) return;
  try {
    OnDevice on(device_);
    Backend(device_.type()).destroyEvent(event_, device_.index());
  } catch (const c10::Error&) {
    // The device has failed, or its runtime is shutting down. The user's next call reports that.
  }
}

bool StreamEvent::reached() const {
  OnDevice on(device_);
  return Backend(device_.type()).queryEvent(event_);
}

bool StreamEvent::wait_on_host() const {
  if (reached()) return false;
  OnDevice on(device_);
  Backend(device_.type()).synchronizeEvent(event_);
  return true;
}

void StreamEvent::wait_on_stream(c10::Stream stream) const {
  OnDevice on(device_);
  Backend(device_.type()).block(event_, stream);
}

}  // namespace pyloader
