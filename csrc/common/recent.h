#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

namespace pyloader {

// A thread-safe cache of the last few values that were made, by key.
template <class Value>
class Recent {
 public:
  template <class Make>
  std::shared_ptr<const Value> get(uint64_t key, Make make) {
    std::lock_guard lock(mutex_);
    for (const auto& [known, value] : values_) {
      if (known == key) return value;
    }
    if (values_.size() == kKept) values_.pop_back();
    return values_.emplace_front(key, make()).second;
  }

 private:
  static constexpr size_t kKept = 4;

  std::mutex mutex_;
  std::deque<std::pair<uint64_t, std::shared_ptr<const Value>>> values_;
};

}  // namespace pyloader
