#include <variant>

#include "bindings/core/bind.h"
#include "common/fork.h"
#include "pipeline/ordered_queue.h"

namespace pyloader {
namespace {

// The engine's queue, for one producer in Python. Only turns pass through it: the items themselves stay in a Python
// container, where the garbage collector sees them.
class Tickets {
 public:
  explicit Tickets(size_t depth) : queue_(std::make_unique<Queue>(depth, Queue::kEndless)) {}
  ~Tickets() {
    if (fork_.inherited()) static_cast<void>(queue_.release());
  }

  // Waits for room. False if the queue is closed.
  bool claim() {
    std::optional<uint64_t> ticket = queue().try_claim();
    if (!ticket) {
      WithoutGil released;
      ticket = queue_->claim();
    }
    return ticket ? (ticket_ = *ticket, true) : false;
  }

  void limit(size_t room) { queue().limit(room); }
  void put() { queue().put(ticket_, {}); }

  // Waits until the next item is there. False if the queue is closed first.
  bool wait() {
    if (queue().has_next()) return true;
    wait_until([&](std::chrono::milliseconds timeout) { return queue_->wait(timeout); });
    return queue_->has_next();
  }

  bool take() { return queue().try_take() || (wait() && queue_->try_take()); }

  void close() { queue().close(); }
  void reopen() { queue().reopen(); }
  bool inherited() const { return fork_.inherited(); }

 private:
  using Queue = OrderedQueue<std::monostate>;

  Queue& queue() {
    if (fork_.inherited()) throw std::runtime_error(kForkedLoop);
    return *queue_;
  }

  const ForkWitness fork_;
  std::unique_ptr<Queue> queue_;
  uint64_t ticket_ = 0;
};

}  // namespace

void bind_tickets(py::module_& module) {
  py::class_<Tickets>(module, "Tickets")
      .def(py::init<size_t>())
      .def("claim", &Tickets::claim)
      .def("limit", &Tickets::limit)
      .def("put", &Tickets::put)
      .def("wait", &Tickets::wait)
      .def("take", &Tickets::take)
      .def("close", &Tickets::close)
      .def("reopen", &Tickets::reopen)
      .def_property_readonly("inherited", &Tickets::inherited);
}

}  // namespace pyloader
