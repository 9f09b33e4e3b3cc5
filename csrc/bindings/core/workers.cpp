#include <pybind11/stl.h>

#include <cstring>

#include "bindings/core/bind.h"
#include "workers/task_queue.h"
#include "workers/worker_slot.h"

namespace pyloader {
namespace {

// A slot's bytes, as a buffer. Views of it keep it mapped, and keep the slot from being reused if it is lent.
struct SharedBytes {
  std::shared_ptr<Mapping> mapping;
  Descriptor lent_pipe{};  // From TaskQueue::lend.
};

std::optional<size_t> wait_for_result(const TaskQueue& queue, bool in_order, int milliseconds) {
  // Try with the GIL first. Taking it back from a thread that is busy in Python costs milliseconds.
  if (const std::optional<size_t> slot = queue.wait(in_order, {})) return slot;
  WithoutGil released;
  return queue.wait(in_order, std::chrono::milliseconds(milliseconds));
}

std::optional<SharedBytes> lend(TaskQueue& queue, size_t slot, bool alias) {
  SharedBytes bytes{queue.map(slot, alias), queue.lend(slot)};
  return bytes.lent_pipe ? std::optional(std::move(bytes)) : std::nullopt;
}

// Copies contiguous bytes into the slot, unless they are there already. Returns their offset and size.
std::pair<uint64_t, size_t> bring_in(WorkerSlot& worker, py::handle buffer) {
  Py_buffer view;
  if (PyObject_GetBuffer(buffer.ptr(), &view, PyBUF_ANY_CONTIGUOUS) != 0) throw py::error_already_set();
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> held(&view, PyBuffer_Release);
  const auto size = static_cast<size_t>(view.len);
  if (const std::optional<uint64_t> offset = worker.offset_of(view.buf)) return {*offset, size};
  const uint64_t offset = worker.allocate(size);
  std::memcpy(worker.memory()->data + offset, view.buf, size);
  return {offset, size};
}

}  // namespace

void bind_workers(py::module_& module) {
  py::class_<SharedBytes>(module, "SharedBytes", py::buffer_protocol()).def_buffer([](const SharedBytes& bytes) {
    return py::buffer_info(bytes.mapping->data, static_cast<py::ssize_t>(bytes.mapping->size));
  });
  py::class_<TaskQueue>(module, "TaskQueue")
      .def(py::init<size_t, size_t>())
      .def_property_readonly("descriptor", &TaskQueue::descriptor)
      .def_property_readonly("inherited", &TaskQueue::inherited)
      .def_property_readonly("latest", &TaskQueue::latest)
      .def("post", &TaskQueue::post)
      .def("oldest", &TaskQueue::oldest)
      .def("wait", &wait_for_result)
      .def("end_waits", &TaskQueue::end_waits)
      .def("ticket", &TaskQueue::ticket)
      .def("used", &TaskQueue::used)
      .def("task", [](TaskQueue& queue, size_t slot) { return py::bytes(queue.task(slot)); })
      .def("result", [](TaskQueue& queue, size_t slot) { return py::bytes(queue.result(slot)); })
      .def("memory", [](TaskQueue& queue, size_t slot, bool alias) { return SharedBytes{queue.map(slot, alias)}; })
      .def("lend", &lend)
      .def("loans", &TaskQueue::loans)
      .def("release", &TaskQueue::release)
      .def("withdraw", &TaskQueue::withdraw)
      .def("held_by", &TaskQueue::held_by)
      .def("stop", &TaskQueue::stop)
      .def("close", &TaskQueue::close);
  py::class_<WorkerSlot>(module, "WorkerSlot")
      .def(py::init<int, int32_t>())
      .def("die_with_parent", &WorkerSlot::die_with_parent)
      .def_property_readonly("stopped", &WorkerSlot::stopped)
      .def_property_readonly("rows", &WorkerSlot::rows)
      .def_property_readonly("progress",
                             [](const WorkerSlot& worker) {
                               return py::memoryview::from_buffer(reinterpret_cast<int64_t*>(&worker.row()), {1}, {8});
                             })
      .def("claim",
           [](WorkerSlot& worker, bool eager, uint32_t least_rows) {
             WithoutGil released;
             return worker.claim(eager, least_rows, std::chrono::seconds(10));
           })
      .def("next_row", &WorkerSlot::next_row)
      .def("task", [](WorkerSlot& worker) { return py::bytes(worker.task(worker.slot())); })
      .def_property_readonly("has_columns", &WorkerSlot::has_columns)
      .def("allocate", &WorkerSlot::allocate)
      .def("column", &WorkerSlot::column)
      .def("memory", [](WorkerSlot& worker) { return SharedBytes{worker.memory()}; })
      .def("bring_in", &bring_in)
      .def("has_the_rest", &WorkerSlot::has_the_rest)
      .def("deposit", &WorkerSlot::deposit)
      .def("parts",
           [](WorkerSlot& worker) {
             py::list parts;
             for (const std::string_view part : worker.parts()) parts.append(py::bytes(part));
             return parts;
           })
      .def("finish", &WorkerSlot::finish);
}

}  // namespace pyloader
