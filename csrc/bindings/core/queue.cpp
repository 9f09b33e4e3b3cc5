// What producers in Python need in order to survive Ctrl-C: steps that run no bytecode, and so cannot be split.

#include <pybind11/stl.h>

#include "bindings/core/bind.h"
#include "bindings/core/side_thread.h"
#include "common/fork.h"
#include "gather/row_sharing.h"
#include "pipeline/ordered_queue.h"

namespace pyloader {
namespace {

// Spins before the producer or the consumer sleeps, and times that wait. The GIL must have been dropped.
//
// With tiny items, the two sides take turns every few microseconds, and to sleep and be woken would cost more than the
// work. So a side whose latest waits were all short spins a little, until the other has to wait in its turn. It does
// not yield its core: on a busy machine it would not get that back for milliseconds.
class SpinWait {
 public:
  static constexpr int kShortWaitsFirst = 16;

  SpinWait(std::atomic<uint64_t>& turns, std::atomic<int>& short_waits) : short_waits_(short_waits) {
    const uint64_t mine = ++turns;
    while (short_waits >= kShortWaitsFirst && turns == mine && Clock::now() < end_) {
    }
  }
  ~SpinWait() { short_waits_ = Clock::now() < end_ ? std::min(short_waits_ + 1, kShortWaitsFirst) : 0; }

 private:
  using Clock = std::chrono::steady_clock;
  const Clock::time_point end_ = Clock::now() + std::chrono::microseconds(300);
  std::atomic<int>& short_waits_;
};

// The engine's queue, for Python's objects. They are put and taken only under the GIL.
class Queue {
 public:
  explicit Queue(size_t depth) : queue_(std::make_unique<Objects>(depth, Objects::kEndless)) {}
  ~Queue() {
    if (fork_.inherited()) static_cast<void>(queue_.release());
  }

  // Waits for room, and returns the ticket for put(). Nothing if the queue is closed.
  std::optional<uint64_t> claim() {
    if (const std::optional<uint64_t> ticket = queue().try_claim()) return ticket;
    WithoutGil released;
    const SpinWait spin(turns_, producers_short_waits_);
    return queue_->claim();
  }

  void put(uint64_t ticket, py::object entry, size_t room) {
    queue().limit(room);
    has_put_ = true;
    queue_->put(ticket, std::move(entry));
  }

  // Lets the engine wait for room before it decodes this ticket's batch. It must not be used once the queue is gone.
  std::unique_ptr<RowSharing> turn(uint64_t ticket) { return std::make_unique<Turn>(*this, ticket); }

  py::object peek() {
    const py::object* entry = queue().peek();
    return entry ? *entry : py::none();
  }

  // Waits until the next entry is there or the queue is closed.
  void wait() {
    Objects& objects = queue();
    wait_until([&](std::chrono::milliseconds timeout) {
      const SpinWait spin(turns_, consumers_short_waits_);
      return objects.wait(timeout);
    });
  }

  // Removes `entry` and sets `note`. False if it is no longer the next.
  bool take(py::handle entry, py::object new_note) {
    if (!peek().is(entry)) return false;
    queue_->try_take();
    ++taken;
    std::swap(note, new_note);
    return true;
  }

  void close() { queue().close(); }
  void reopen() { queue().reopen(); }
  bool inherited() const { return fork_.inherited(); }

  // For the garbage collector: an error's traceback, for one, leads back to the queue's owner.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    const auto holder = reinterpret_cast<py::detail::instance*>(self)->get_value_and_holder();
    const Queue* queue = holder.holder_constructed() ? holder.value_ptr<Queue>() : nullptr;
    if (!queue || queue->inherited()) return 0;
    int stop = visit(queue->note.ptr(), arg);
    queue->queue_->for_each([&](const py::object& entry) { stop = stop ? stop : visit(entry.ptr(), arg); });
    return stop;
  }

  uint64_t taken = 0;
  py::object note = py::none();

 private:
  using Objects = OrderedQueue<py::object>;

  struct Turn final : RowSharing {
    Turn(Queue& owner, uint64_t ticket) : owner(owner), ticket(ticket) {}

    bool works_ahead() const override { return true; }

    // A limit would open the queue past its first two, and Python may yet make far more of what the engine has read.
    void wait_for_room(size_t batches) override {
      if (owner.has_put_) owner.queue_->limit(batches);
      owner.queue_->wait_for_room(ticket);
    }

    Queue& owner;
    const uint64_t ticket;
  };

  Objects& queue() {
    if (fork_.inherited()) throw std::runtime_error(kForkedLoop);
    return *queue_;
  }

  const ForkWitness fork_;
  std::unique_ptr<Objects> queue_;
  std::atomic<bool> has_put_{false};
  std::atomic<uint64_t> turns_{0};
  std::atomic<int> producers_short_waits_{0}, consumers_short_waits_{0};
};

// Takes a (batch, commit) pair from `offers`, calls commit(), and returns the batch. On False, it takes the next pair.
// It has no destructors, since Python may unwind a background thread through it at exit.
PyObject* hand_over(PyObject*, PyObject* offers) {
  if (!PyIter_Check(offers)) return PyErr_Format(PyExc_TypeError, "offers must be an iterator");
  while (PyObject* offer = PyIter_Next(offers)) {
    PyObject *batch = nullptr, *commit = nullptr;
    PyObject* result = PyArg_UnpackTuple(offer, "offer", 2, 2, &batch, &commit) ? PyObject_CallNoArgs(commit) : nullptr;
    const bool again = result == Py_False;
    batch = result && !again ? Py_NewRef(batch) : nullptr;
    Py_XDECREF(result);
    Py_DECREF(offer);
    if (!again) return batch;
  }
  if (!PyErr_Occurred()) PyErr_SetNone(PyExc_StopIteration);
  return nullptr;
}

// Calls a function so that Ctrl-C cannot split it. The function must be short, and must not wait for the caller.
void call_whole(py::handle function) {
  const auto call = [function] {
    WithGil held;
    call_back(function.ptr(), py::tuple());
  };
  if (!hears_signals()) return call();
  WithoutGil released;
  aside(call).get();
}

}  // namespace

void bind_queue(py::module_& module) {
  const py::custom_type_setup collected([](PyHeapTypeObject* heap) {
    heap->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
    heap->ht_type.tp_traverse = Queue::traverse;
  });
  py::class_<RowSharing>(module, "RowSharing");
  py::class_<Queue>(module, "Queue", collected)
      .def(py::init<size_t>())
      .def("claim", &Queue::claim)
      .def("put", &Queue::put)
      .def("turn", &Queue::turn)
      .def("peek", &Queue::peek)
      .def("wait", &Queue::wait)
      .def("take", &Queue::take)
      .def("close", &Queue::close)
      .def("reopen", &Queue::reopen)
      .def_readonly("taken", &Queue::taken)
      .def_readwrite("note", &Queue::note)
      .def_property_readonly("inherited", &Queue::inherited);
  static PyMethodDef plain[] = {{"hand_over", hand_over, METH_O, nullptr}, {}};
  if (PyModule_AddFunctions(module.ptr(), plain) != 0) throw py::error_already_set();
  module.def("call_whole", &call_whole);
}

}  // namespace pyloader
