#pragma once

#include <c10/core/Device.h>

#include "common/fork.h"

namespace pyloader {

// Pins memory that we mapped ourselves. Where the runtime cannot, copies from it are staged as any others are.
class Registration {
 public:
  Registration(c10::Device device, void* data, size_t bytes);
  Registration(const Registration&) = delete;
  ~Registration();

 private:
  const ForkWitness fork_;
  const c10::Device device_;
  void* data_ = nullptr;  // Null unless it is pinned.
};

}  // namespace pyloader
