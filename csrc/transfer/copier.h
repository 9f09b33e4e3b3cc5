#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "common/shared_work.h"

namespace pyloader {

// Copies host memory on several threads, since one core cannot feed the bus. One thread uses it at a time.
//
// torch's own threads will not do: torchrun turns them off, through OMP_NUM_THREADS.
class Copier {
 public:
  // The caller is one of the threads. The others start with the first large copy.
  explicit Copier(size_t threads) : threads_(threads) {}
  ~Copier();

  void add(uint8_t* target, const uint8_t* source, size_t bytes);
  // Makes all the copies that were added, and returns when they are done.
  void run();

 private:
  struct Part {
    uint8_t* target;
    const uint8_t* source;
    size_t bytes;
  };

  void wake_helpers();
  void help();

  size_t threads_;
  std::vector<Part> parts_;
  SharedWork shared_work_;
  std::mutex mutex_;  // Guards `stopping_`.
  bool stopping_ = false;
  std::condition_variable changed_;
  std::vector<std::thread> helpers_;
};

}  // namespace pyloader
