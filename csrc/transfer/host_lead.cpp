#include "transfer/host_lead.h"

#include <utility>

namespace pyloader {

bool Lead::add(size_t most) {
  std::lock_guard one_at_a_time(add_mutex_);
  bool waited = earlier_ && earlier_->wait_on_host();
  std::unique_lock lock(mutex_);
  if (earlier_) in_use_.push_back(std::exchange(earlier_, nullptr));
  ++waiting_;
  // The oldest is free once the stream has reached the next one's hand-over.
  while (in_use_.size() > 1 && in_use_.size() + waiting_ > most) {
    const std::shared_ptr<const StreamEvent> oldest = std::move(in_use_[0]), next = in_use_[1];
    in_use_.pop_front();
    lock.unlock();
    waited |= next->wait_on_host();
    lock.lock();
  }
  return waited;
}

void Lead::hand_over(c10::Stream consumer) {
  auto event = std::make_shared<const StreamEvent>(consumer);
  per_device_.handed_over.set(event);
  std::lock_guard lock(mutex_);
  --waiting_;
  in_use_.push_back(std::move(event));
}

}  // namespace pyloader
