#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

namespace pyloader {

// What a producer does in place of sleeping: nothing, by default.
struct NoChores {
  bool pending() const { return false; }
  void help() const {}
};

// A bounded queue that any number of producers fill out of order and one consumer empties in order.
//
// A producer claims a ticket, makes that item and puts it. At most `depth` tickets are claimed and not yet taken, so a
// put never waits. Items are moved, never copied, and none is destroyed under the lock.
template <class Item>
class OrderedQueue {
 public:
  static constexpr uint64_t kEndless = UINT64_MAX;

  // Until limit() says how many items of their size fit, there is room for two.
  OrderedQueue(size_t depth, uint64_t tickets) : slots_(depth), tickets_(tickets), room_(std::min<size_t>(depth, 2)) {}

  size_t depth() const { return slots_.size(); }

  // The least of all calls counts.
  void limit(size_t room) {
    std::lock_guard lock(mutex_);
    room_ = std::min(room, std::exchange(limited_, true) ? room_ : depth());
    if (sleepers_ > 0 && can_claim()) changed_.notify_all();
  }

  // Waits for room. Gives nothing once all items are made or the queue is closed.
  template <class Chores = NoChores>
  std::optional<uint64_t> claim(Chores&& chores = {}) {
    std::unique_lock lock(mutex_);
    wait_until(lock, chores, [&] { return closed_ || made_ == tickets_ || can_claim(); });
    if (!can_claim()) return std::nullopt;
    const uint64_t ticket = claimed_++;
    // The consumer wakes one producer, and each passes the word on. That keeps system calls off the consumer's thread.
    if (can_claim()) unlock_and_wake(lock);
    return ticket;
  }

  std::optional<uint64_t> try_claim() {
    std::lock_guard lock(mutex_);
    return can_claim() ? std::optional(claimed_++) : std::nullopt;
  }

  // For a ticket that was claimed before limit() took its room away. False if the queue is closed first.
  template <class Chores = NoChores>
  bool wait_for_room(uint64_t ticket, Chores&& chores = {}) {
    std::unique_lock lock(mutex_);
    ++without_room_;
    wait_until(lock, chores, [&] { return closed_ || ticket - taken_ < room_; });
    --without_room_;
    return !closed_;
  }

  // Whether so many producers can each have an item of their own.
  bool keeps_busy(size_t producers) const {
    std::lock_guard lock(mutex_);
    return sleepers_ == 0 && std::min<uint64_t>(room_, tickets_ - made_) >= producers;
  }

  // Tells the producers that chores are pending.
  void call_for_help() {
    std::lock_guard lock(mutex_);
    if (sleepers_ > 0) changed_.notify_all();
  }

  void put(uint64_t ticket, Item item) {
    std::unique_lock lock(mutex_);
    slots_[ticket % depth()].emplace(std::move(item));
    const bool wake = consumer_waits_ && ticket == taken_, last = ++made_ == tickets_;
    lock.unlock();
    if (wake) ready_.notify_all();
    if (last) changed_.notify_all();
  }

  // The next item, if it is there. With `lazily`, producers sleep on until half the room is free: waking a thread costs
  // more than making a small batch.
  std::optional<Item> try_take(bool lazily = false) {
    std::unique_lock lock(mutex_);
    if (!head()) return std::nullopt;
    std::optional<Item> item(std::move(head()));
    head().reset();
    ++taken_;
    if (without_room_ > 0 || (can_claim() && (!lazily || claimed_ - taken_ <= room_ / 2))) unlock_and_wake(lock);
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
    changed_.notify_all();
    ready_.notify_all();
  }

  void reopen() {
    std::lock_guard lock(mutex_);
    closed_ = false;
  }

  // The next item, if it is there. It stays until the consumer takes it.
  const Item* peek() {
    std::lock_guard lock(mutex_);
    return head() ? &*head() : nullptr;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    std::lock_guard lock(mutex_);
    for (uint64_t ticket = taken_, left = made_ - taken_; left > 0; ++ticket) {
      if (const std::optional<Item>& slot = slots_[ticket % depth()]) --left, visit(*slot);
    }
  }

  bool closed() const {
    std::lock_guard lock(mutex_);
    return closed_;
  }

 private:
  std::optional<Item>& head() { return slots_[taken_ % depth()]; }
  bool can_claim() const { return !closed_ && claimed_ < tickets_ && claimed_ - taken_ < room_; }

  // Chores come first: they finish an item that is due sooner than any new one.
  template <class Chores, class Ready>
  void wait_until(std::unique_lock<std::mutex>& lock, Chores& chores, Ready ready) {
    for (;;) {
      if (chores.pending()) {
        lock.unlock();
        chores.help();
        lock.lock();
      } else if (ready()) {
        return;
      } else {
        ++sleepers_;
        changed_.wait(lock);
        --sleepers_;
      }
    }
  }

  void unlock_and_wake(std::unique_lock<std::mutex>& lock) {
    const bool any = sleepers_ > 0, alike = without_room_ == 0;
    lock.unlock();
    if (any) alike ? changed_.notify_one() : changed_.notify_all();
  }

  mutable std::mutex mutex_;  // Guards everything below.
  std::condition_variable changed_, ready_;
  std::vector<std::optional<Item>> slots_;
  const uint64_t tickets_;
  size_t room_;
  uint64_t claimed_ = 0, made_ = 0, taken_ = 0;
  int sleepers_ = 0, without_room_ = 0, consumer_waits_ = 0;
  bool limited_ = false, closed_ = false;
};

}  // namespace pyloader
