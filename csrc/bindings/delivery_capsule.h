#pragma once

#include <Python.h>

#include <exception>
#include <memory>

#include "common/delivery.h"

namespace pyloader {

// What the torch-facing module hands to the core module, in a capsule. They share no other type.
struct Outlet {
  static constexpr const char* kCapsuleName = "pyloader.outlet.5";

  std::shared_ptr<Delivery> delivery;
  // A new reference to one tensor of a received batch, or null with an exception set.
  PyObject* (*take)(BatchBuffers& buffers, size_t tensor);
  // If the error is one of torch's, sets the matching Python exception and returns true.
  bool (*translate)(const std::exception_ptr& error);
};

}  // namespace pyloader
