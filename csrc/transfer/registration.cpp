#include "transfer/registration.h"

#include <dlfcn.h>

#include "transfer/streams.h"

namespace pyloader {
namespace {

constexpr unsigned kForAllDevices = 1;  // cudaHostRegisterPortable

template <class... Arguments>
bool call_runtime(const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_DEFAULT, name));
  if (!function || function(arguments...) == 0) return function;
  // torch would take the error for that of its next kernel.
  if (const auto clear = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "cudaGetLastError"))) clear();
  return false;
}

}  // namespace

Registration::Registration(c10::Device device, void* data, size_t bytes) : device_(device) {
  if (!device.is_cuda()) return;
  OnDevice on(device);
  if (call_runtime("cudaHostRegister", data, bytes, kForAllDevices)) data_ = data;
}

Registration::~Registration() {
  if (!data_ || fork_.inherited()) return;
  try {
    OnDevice on(device_);
    call_runtime("cudaHostUnregister", data_);
  } catch (const c10::Error&) {
    // The device has failed, or its runtime is shutting down.
  }
}

}  // namespace pyloader
