// Python runs signal handlers only on its main thread, so code that Ctrl-C must not split runs on another.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <future>
#include <thread>

#include "bindings/gil.h"

namespace pyloader {

// Whether this is the main thread. False during interpreter shutdown, when no other thread could take the GIL.
inline bool hears_signals() { return syscall(SYS_gettid) == getpid() && Py_IsInitialized(); }

// Starts `work` on a thread of its own, which goes on even if nobody waits for it.
template <class Work>
auto aside(Work work) {
  std::packaged_task<decltype(work())()> task(std::move(work));
  auto done = task.get_future();
  std::thread(std::move(task)).detach();
  return done;
}

}  // namespace pyloader
