#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

namespace pyloader {

// A bounded queue that any number of producers fill out of order and one consumer empties in order.
//
// A producer claims a ticket, makes that item and puts it. At most `depth` tickets are claimed and not yet taken, so a
// put never waits. Items are moved, never copied, and none is destroyed under the lock.
template <class Item>
class OrderedQueue {
 public:
  static constexpr uint64_t kEndless = UINT64_MAX;

  OrderedQueue(size_t depth, uint64_t tickets) : slots_(depth), tickets_(tickets) {}

  size_t depth() const { return slots_.size(); }

  // Waits for room. Gives nothing once the tickets have run out or the queue is closed.
  std::optional<uint64_t> claim() {
    std::unique_lock lock(mutex_);
    while (!finished() && !has_room()) {
      ++sleepers_;
      room_.wait(lock);
      --sleepers_;
    }
    if (finished()) return std::nullopt;
    const uint64_t ticket = claimed_++;
    // The consumer wakes one producer, and each passes the word on. That keeps system calls off the consumer's thread.
    const bool wake = sleepers_ > 0 && (has_room() || finished());
    lock.unlock();
    if (wake) ticket + 1 == tickets_ ? room_.notify_all() : room_.notify_one();
    return ticket;
  }

  std::optional<uint64_t> try_claim() {
    std::lock_guard lock(mutex_);
    if (finished() || !has_room()) return std::nullopt;
    if (claimed_ + 1 == tickets_) room_.notify_all();
    return claimed_++;
  }

  void put(uint64_t ticket, Item item) {
    std::unique_lock lock(mutex_);
    slots_[ticket % depth()].emplace(std::move(item));
    const bool wake = consumer_waits_ && ticket == taken_;
    lock.unlock();
    if (wake) ready_.notify_all();
  }

  // The next item, if it is there. Producers sleep on until `refill_at` slots are free: waking a thread costs more than
  // making a small batch.
  std::optional<Item> try_take(size_t refill_at = 1) {
    std::unique_lock lock(mutex_);
    if (!head()) return std::nullopt;
    std::optional<Item> item(std::move(head()));
    head().reset();
    ++taken_;
    const bool wake = sleepers_ > 0 && depth() - (claimed_ - taken_) >= refill_at;
    lock.unlock();
    if (wake) room_.notify_one();
    return item;
  }

  // Waits until the next item is there or the queue is closed. False if the time runs out first.
  bool wait(std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    ++consumer_waits_;
    const bool done = ready_.wait_for(lock, timeout, [&] { return head() || closed_; });
    --consumer_waits_;
    return done;
  }

  // No more tickets are given out. Those already out may still be put, and items may still be taken.
  void close() {
    std::lock_guard lock(mutex_);
    closed_ = true;
    room_.notify_all();
    ready_.notify_all();
  }

  void reopen() {
    std::lock_guard lock(mutex_);
    closed_ = false;
  }

  bool has_next() {
    std::lock_guard lock(mutex_);
    return head().has_value();
  }

  bool closed() const {
    std::lock_guard lock(mutex_);
    return closed_;
  }

 private:
  std::optional<Item>& head() { return slots_[taken_ % depth()]; }
  bool finished() const { return closed_ || claimed_ == tickets_; }
  bool has_room() const { return claimed_ - taken_ < depth(); }

  mutable std::mutex mutex_;  // Guards everything below.
  std::condition_variable room_, ready_;
  std::vector<std::optional<Item>> slots_;
  const uint64_t tickets_;
  uint64_t claimed_ = 0, taken_ = 0;
  int sleepers_ = 0, consumer_waits_ = 0;
  bool closed_ = false;
};

}  // namespace pyloader
