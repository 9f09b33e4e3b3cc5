#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

namespace pyloader {

// A parallel for-loop in which other threads may help. It has no threads of its own.
class SharedWork {
 public:
  using Task = std::function<void(size_t part)>;

  // Returns once `task` has run for each part, here or in help(). `wake` tells the others that work is pending.
  // It throws what a plain loop would: the error of the first part that fails.
  template <class Wake>
  void share(size_t parts, const Task& task, Wake wake) {
    Job job{task, parts};
    std::unique_lock lock(mutex_);
    jobs_.push_back(&job);
    pending_ = true;
    lock.unlock();
    wake();
    work_on(job, lock);
    helped_.wait(lock, [&] { return job.helpers == 0; });
    if (job.error) std::rethrow_exception(job.error);
  }

  bool pending() const { return pending_.load(std::memory_order_relaxed); }  // help() looks again, under the lock.

  // Works on the oldest job until all its parts are taken.
  void help() {
    std::unique_lock lock(mutex_);
    if (jobs_.empty()) return;
    Job& job = *jobs_.front();
    ++job.helpers;
    lock.unlock();
    work_on(job, lock);
    if (--job.helpers == 0) helped_.notify_all();
  }

 private:
  struct Job {
    const Task& task;
    const size_t parts;
    std::atomic<size_t> next{0};
    size_t helpers = 0, failed = SIZE_MAX;
    std::exception_ptr error = nullptr;
  };

  // Returns with the lock taken.
  void work_on(Job& job, std::unique_lock<std::mutex>& lock) {
    size_t part;
    try {
      while ((part = job.next++) < job.parts) job.task(part);
      lock.lock();
    } catch (...) {
      job.next = job.parts;
      lock.lock();
      if (part < job.failed) job.failed = part, job.error = std::current_exception();
    }
    std::erase(jobs_, &job);
    pending_ = !jobs_.empty();
  }

  std::mutex mutex_;  // Guards the jobs, except for their `next`.
  std::condition_variable helped_;
  std::vector<Job*> jobs_;
  std::atomic<bool> pending_{false};
};

}  // namespace pyloader
