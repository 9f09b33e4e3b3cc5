#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "common/clock.h"
#include "common/shared_work.h"
#include "gather/gather.h"
#include "pipeline/lookahead.h"
#include "pipeline/ordered_queue.h"

namespace pyloader {

struct Job {
  std::shared_ptr<const Source> source;
  std::shared_ptr<const Plan> plan;
  std::shared_ptr<const Schedule> schedule;
  std::shared_ptr<Delivery> delivery;
  ReadAhead read_ahead = {};
};

// An error travels through the queue in its batch's place.
struct Outcome {
  Batch batch;
  std::exception_ptr error;
};

// Threads that make the batches of one loop. One consumer at a time calls the methods, none of which waits for long.
//
// The rows of a slow batch are shared among the workers, so all are busy however few batches may be made ahead.
// When batches take less time than waking a thread is worth, a consumer that finds none ready makes one itself, and
// one worker stands down to leave it a core. A device's consumer never does: filling pinned memory may wait on a copy.
class Pipeline {
 public:
  // With a depth of 0 there are no threads, and the consumer makes every batch.
  Pipeline(Job job, size_t threads, size_t depth);
  ~Pipeline();

  std::optional<Outcome> try_take();

  // Takes back a batch that has been unpacked. Freeing what a worker allocated would need the lock of that worker's
  // heap, and for small batches both would often sleep on it.
  void recycle(Batch batch);

  // Works or sleeps until the next batch may be there. False if the time ran out.
  bool wait(std::chrono::milliseconds timeout);

  // Workers finish or drop the batch in hand, and leave.
  void stop();
  bool stopped() const { return queue_.closed(); }
  // False if a worker is still running when the time runs out.
  bool join(std::chrono::milliseconds timeout);

  // Summed over threads.
  double busy_seconds() const { return busy_.seconds(); }
  // The part of that which went to waiting for chunks and blocks.
  double load_seconds() const { return lookahead_.wait_seconds(); }

 private:
  // One thread's way to make batches, and to help with those of others.
  class Maker final : public RowSharing {
   public:
    explicit Maker(Pipeline& pipeline)
        : pipeline_(pipeline),
          gatherer_(*pipeline.job_.source, *pipeline.job_.plan, *pipeline.job_.delivery, *this, &pipeline.stopping_) {}

    // Puts the step's batch in the queue, or `error` if there is one.
    void make(uint64_t step, std::exception_ptr error = nullptr);

    bool pending() const { return pipeline_.shared_work_.pending(); }
    void help();

   private:
    bool works_ahead() const override { return pipeline_.workers_ > 0; }
    void wait_for_room(size_t batches) override;
    bool has_idle_threads() const override;
    void run(size_t parts, const std::function<void(size_t)>& task) override;

    Pipeline& pipeline_;
    Gatherer gatherer_;
    BatchIndices batch_rows_;
    uint64_t step_ = 0;
    size_t room_ = 0;    // What this thread last told the queue.
    int64_t start_ = 0;  // Of the batch in hand, moved on by the time spent waiting for room.
  };

  void work(bool spare);
  void note_duration(int64_t nanoseconds);
  Batch take_spent();
  bool quick() const;

  const Job job_;
  const size_t workers_;
  Lookahead lookahead_;
  OrderedQueue<Outcome> queue_;
  std::atomic<bool> stopping_{false};
  SharedWork shared_work_;
  Maker consumer_{*this};
  TimeTotal busy_;
  std::atomic<int> quick_score_{0};  // Only a hint, so relaxed.

  std::mutex spent_mutex_;
  std::vector<Batch> spent_;

  std::mutex mutex_;  // Guards `running_`, and changes to `stopping_`.
  size_t running_ = 0;
  std::condition_variable changed_;
  std::vector<std::thread> threads_;
};

}  // namespace pyloader
