#include "transfer/streams.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>
#include <unordered_map>

namespace pyloader {

void select_device(c10::Device device) { c10::impl::VirtualGuardImpl(device.type()).setDevice(device); }

c10::Stream side_stream(c10::Device device) {
  static std::mutex mutex;
  static auto& streams = *new std::unordered_map<c10::Device, c10::Stream>;
  std::lock_guard lock(mutex);
  if (!streams.contains(device)) {
    c10::DeviceGuard on(device);
    // torch hands out pooled streams in turn. Few others draw from the high-priority pool, so ours is seldom shared.
    streams.emplace(device, c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true));
  }
  return streams.at(device);
}

c10::Stream current_stream(c10::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

Mark::Mark(c10::Stream stream) : device_(stream.device()), event_(std::make_unique<c10::Event>(stream.device_type())) {
  c10::DeviceGuard on(device_);
  event_->record(stream);
}

Mark::~Mark() {
  if (fork_.inherited()) {
    static_cast<void>(event_.release());  // A forked child cannot use the device.
    return;
  }
  try {
    c10::DeviceGuard on(device_);
    event_.reset();
  } catch (const c10::Error&) {
    // The device has failed, or its runtime is shutting down. The user's next call reports that.
  }
}

bool Mark::reached() const { return event_->query(); }

void Mark::wait_on_host() const { event_->synchronize(); }

void Mark::hold_back(c10::Stream stream) const {
  c10::DeviceGuard on(device_);
  event_->block(stream);
}

}  // namespace pyloader
