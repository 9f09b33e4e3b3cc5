#include "transfer/forks.h"

#include <pthread.h>

#include <mutex>
#include <vector>

namespace pyloader {
namespace {

class LeakedStorages {
 public:
  static LeakedStorages& get() {
    static LeakedStorages& instance = *new LeakedStorages;
    return instance;
  }

  void add(const c10::Storage& storage) {
    std::lock_guard lock(mutex_);
    if (storages_.size() >= sweep_at_) {
      std::erase_if(storages_, [](const Weak& known) { return known.expired(); });
      sweep_at_ = 2 * storages_.size() + 64;
    }
    storages_.push_back(storage.getWeakStorageImpl());
  }

 private:
  using Weak = c10::weak_intrusive_ptr<c10::StorageImpl>;

  LeakedStorages() {
    pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); }, [] { get().disown(); });
  }

  // The child has one thread, so no storage is freed meanwhile. A strong reference could need the GIL.
  void disown() {
    for (const Weak& storage : storages_) {
      if (!storage.expired()) storage._unsafe_get_target()->_mutable_data_ptr_no_checks().release_context();
    }
    mutex_.unlock();
  }

  std::mutex mutex_;  // Guards the two below.
  std::vector<Weak> storages_;
  size_t sweep_at_ = 0;
};

}  // namespace

void leak_in_children(const c10::Storage& storage) { LeakedStorages::get().add(storage); }

}  // namespace pyloader
