#include "pipeline/pipeline.h"

#include <pthread.h>

#include <algorithm>

namespace pyloader {
namespace {

constexpr int64_t kQuickBatchNs = 250'000;
// Batches count as quick from this score on. A quick one adds 1 and a slow one takes 1, so a stray delay changes
// nothing.
constexpr int kQuickFrom = 4, kTopScore = 8;

}  // namespace

Pipeline::Pipeline(Job job, size_t threads, size_t depth)
    : job_(std::move(job)),
      workers_(depth ? threads : 0),
      lookahead_(job_.source, job_.schedule, job_.read_ahead),
      queue_(std::max<size_t>(depth, 1), job_.schedule->steps()) {
  threads_.reserve(workers_);
  std::lock_guard lock(mutex_);
  try {
    for (; running_ < workers_; ++running_) threads_.emplace_back(&Pipeline::work, this, running_ == 1);
  } catch (const std::system_error&) {
    if (threads_.empty()) throw;  // Fewer threads than asked for make the same batches.
  }
}

Pipeline::~Pipeline() {
  stop();
  for (std::thread& thread : threads_) thread.join();
}

bool Pipeline::quick() const { return quick_score_.load(std::memory_order_relaxed) >= kQuickFrom; }

void Pipeline::work(bool spare) {
  pthread_setname_np(pthread_self(), "pyloader");
  const Cancellation cancellation(&stopping_);  // Also while it helps with another's batch.
  std::exception_ptr error;
  try {
    job_.delivery->enter_thread();
  } catch (...) {
    error = std::current_exception();
  }
  spare &= !job_.delivery->to_device();
  Maker maker(*this);
  while (const std::optional<uint64_t> step = queue_.claim(maker)) {
    maker.make(*step, error);
    if (spare && quick()) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return stopping_ || !quick(); });
    }
  }
  std::lock_guard lock(mutex_);
  --running_;
  changed_.notify_all();
}

void Pipeline::Maker::make(uint64_t step, std::exception_ptr error) {
  const Job& job = pipeline_.job_;
  step_ = step, start_ = now_ns();
  Outcome outcome{{}, error};
  if (!error) {
    try {
      std::unique_ptr<Stage> stage = job.delivery->begin_stage("pyloader::gather");
      while (!pipeline_.lookahead_.wait_for(step, kCancelCheck)) {
      }
      job.schedule->deal(step, batch_rows_, job.plan->draws);
      outcome.batch = gatherer_.gather(batch_rows_, pipeline_.take_spent());
      stage.reset();
      if (job.delivery->to_device()) stage = job.delivery->begin_stage("pyloader::copy");
      outcome.batch.batch_buffers->send();
    } catch (const Cancelled&) {
      return;
    } catch (...) {
      outcome.error = std::current_exception();
    }
  }
  const int64_t elapsed = now_ns() - start_;
  pipeline_.busy_.add(elapsed);
  pipeline_.queue_.put(step, std::move(outcome));
  pipeline_.note_duration(elapsed);
}

void Pipeline::Maker::wait_for_room(size_t batches) {
  if (std::exchange(room_, batches) == batches) return;  // The step was claimed under this limit.
  pipeline_.queue_.limit(batches);
  if (this == &pipeline_.consumer_) return;  // Only it can make room.
  const int64_t before = now_ns();
  if (!pipeline_.queue_.wait_for_room(step_, *this)) throw Cancelled();
  start_ += now_ns() - before;
}

bool Pipeline::Maker::has_idle_threads() const { return !pipeline_.queue_.keeps_busy(pipeline_.workers_); }

void Pipeline::Maker::run(size_t parts, const std::function<void(size_t)>& task) {
  if (parts == 1 || pipeline_.quick()) return RowSharing::run(parts, task);
  pipeline_.shared_work_.share(parts, task, [&] { pipeline_.queue_.call_for_help(); });
}

void Pipeline::Maker::help() {
  Timed timed(pipeline_.busy_);
  const std::unique_ptr<Stage> stage = pipeline_.job_.delivery->begin_stage("pyloader::help");
  pipeline_.shared_work_.help();
}

void Pipeline::note_duration(int64_t nanoseconds) {
  const int before = quick_score_.load(std::memory_order_relaxed);
  const int score = std::clamp(before + (nanoseconds < kQuickBatchNs ? 1 : -1), 0, kTopScore);
  if (score == before) return;
  quick_score_.store(score, std::memory_order_relaxed);
  if (score < kQuickFrom) {
    std::lock_guard lock(mutex_);
    changed_.notify_all();
  }
}

std::optional<Outcome> Pipeline::try_take() {
  std::optional<Outcome> outcome = queue_.try_take(quick());
  if (outcome) lookahead_.advance();
  return outcome;
}

void Pipeline::recycle(Batch batch) {
  if (job_.delivery->to_device()) batch.batch_buffers.reset();  // It still refers to the tensors.
  std::lock_guard lock(spent_mutex_);
  spent_.push_back(std::move(batch));
}

Batch Pipeline::take_spent() {
  std::lock_guard lock(spent_mutex_);
  if (spent_.empty()) return {};
  Batch batch = std::move(spent_.back());
  spent_.pop_back();
  return batch;
}

bool Pipeline::wait(std::chrono::milliseconds timeout) {
  // It must stay free to hear an interrupt, so it makes no batch that would wait for storage.
  if (threads_.empty() || (quick() && !job_.delivery->to_device() && lookahead_.leads_by(queue_.depth()))) {
    if (const std::optional<uint64_t> step = queue_.try_claim()) {
      consumer_.make(*step);
      return true;
    }
  }
  return queue_.wait(timeout);
}

void Pipeline::stop() {
  queue_.close();
  lookahead_.stop();
  std::lock_guard lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

bool Pipeline::join(std::chrono::milliseconds timeout) {
  if (!lookahead_.join(timeout)) return false;
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, timeout, [&] { return running_ == 0; });
}

}  // namespace pyloader
