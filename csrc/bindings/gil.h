#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <chrono>
#include <memory>

namespace pyloader {

namespace py = pybind11;

// Runs something that may ask for the GIL.
//
// When a background thread does so during interpreter exit, Python before 3.14 unwinds it, and unwinding through C++
// aborts the process. This parks such a thread for good, as later Pythons do. `call` itself must not throw.
template <class Call>
void park_if_exiting(Call call) {
  struct Guard {
    bool unwound = true;
    ~Guard() {
      while (unwound) pause();
    }
  } guard;
  call();
  guard.unwound = false;
}

// Drops the GIL for a scope.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() noexcept(false) {
    park_if_exiting([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

// Holds the GIL for a scope, on any thread. No lock of ours may be held.
class WithGil {
 public:
  WithGil() {
    park_if_exiting([&] { state_ = PyGILState_Ensure(); });
  }
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

// A reference to a Python object that any thread may drop, with or without the GIL.
inline std::shared_ptr<PyObject> share(py::object object) {
  return {object.release().ptr(), [](PyObject* dropped) {
            WithGil held;
            Py_DECREF(dropped);
          }};
}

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

// Long work without the GIL calls this between its steps. Every 100 ms it runs signal handlers, and throws their error.
class SignalCheck {
 public:
  void operator()() {
    if (std::chrono::steady_clock::now() - last_ < std::chrono::milliseconds(100)) return;
    WithGil held;
    last_ = std::chrono::steady_clock::now();
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// How many calls of call_back() this thread is inside.
inline thread_local int callback_depth = 0;

// Calls Python from a worker, which must hold the GIL.
inline py::object call_back(PyObject* function, const py::tuple& arguments) {
  PyObject* result = nullptr;
  ++callback_depth;
  park_if_exiting([&] { result = PyObject_Call(function, arguments.ptr(), nullptr); });
  --callback_depth;
  return checked(result);
}

}  // namespace pyloader
