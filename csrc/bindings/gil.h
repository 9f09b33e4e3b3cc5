#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <chrono>

namespace pyloader {

namespace py = pybind11;

// Drops the GIL for a scope.
//
// When a daemon thread asks for the GIL during interpreter exit, Python before 3.14 unwinds it, and unwinding out of a
// destructor aborts the process. This parks such a thread for good, as later Pythons do.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() noexcept(false) {
    struct ParkIfUnwound {
      bool unwound = true;
      ~ParkIfUnwound() {
        while (unwound) pause();
      }
    } guard;
    PyEval_RestoreThread(state_);
    guard.unwound = false;
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

// Calls `attempt(timeout)` without the GIL until it returns true. Raises what a signal handler raises, as for Ctrl-C.
template <class Attempt>
void wait_until(Attempt attempt) {
  for (;;) {
    {
      WithoutGil released;
      if (attempt(std::chrono::milliseconds(50))) return;
    }
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }
}

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

}  // namespace pyloader
