#include <pybind11/stl.h>

#include <cstring>

#include "bindings/core/bind.h"
#include "workers/dealer.h"
#include "workers/seat.h"

namespace pyloader {
namespace {

// A slot's bytes, as a buffer. Views of it keep it mapped, and keep its loan open if it has one.
struct SharedBytes {
  std::shared_ptr<Mapping> mapping;
  Descriptor loan{};
};

std::optional<size_t> wait_for_result(const Dealer& dealer, bool in_order, int milliseconds) {
  // To drop the GIL beside a thread that is busy in Python would cost milliseconds.
  if (const std::optional<size_t> slot = dealer.wait(in_order, {})) return slot;
  WithoutGil released;
  return dealer.wait(in_order, std::chrono::milliseconds(milliseconds));
}

std::optional<SharedBytes> lend(Dealer& dealer, size_t slot, bool alias) {
  SharedBytes lent{dealer.map(slot, alias), dealer.lend(slot)};
  return lent.loan ? std::optional(std::move(lent)) : std::nullopt;
}

// Copies contiguous bytes into the slot, unless they lie there. Gives their offset and size.
std::pair<uint64_t, size_t> bring_in(Seat& seat, py::handle buffer) {
  Py_buffer view;
  if (PyObject_GetBuffer(buffer.ptr(), &view, PyBUF_ANY_CONTIGUOUS) != 0) throw py::error_already_set();
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> held(&view, PyBuffer_Release);
  const auto size = static_cast<size_t>(view.len);
  if (const std::optional<uint64_t> offset = seat.offset_of(view.buf)) return {*offset, size};
  const uint64_t offset = seat.allocate(size);
  std::memcpy(seat.memory()->data + offset, view.buf, size);
  return {offset, size};
}

}  // namespace

void bind_workers(py::module_& module) {
  py::class_<SharedBytes>(module, "SharedBytes", py::buffer_protocol()).def_buffer([](const SharedBytes& bytes) {
    return py::buffer_info(bytes.mapping->data, static_cast<py::ssize_t>(bytes.mapping->size));
  });
  py::class_<Dealer>(module, "Dealer")
      .def(py::init<size_t, size_t>())
      .def_property_readonly("descriptor", &Dealer::descriptor)
      .def_property_readonly("inherited", &Dealer::inherited)
      .def_property_readonly("latest", &Dealer::latest)
      .def("post", &Dealer::post)
      .def("oldest", &Dealer::oldest)
      .def("wait", &wait_for_result)
      .def("end_waits", &Dealer::end_waits)
      .def("ticket", &Dealer::ticket)
      .def("used", &Dealer::used)
      .def("task", [](Dealer& dealer, size_t slot) { return py::bytes(dealer.task(slot)); })
      .def("result", [](Dealer& dealer, size_t slot) { return py::bytes(dealer.result(slot)); })
      .def("memory", [](Dealer& dealer, size_t slot, bool alias) { return SharedBytes{dealer.map(slot, alias)}; })
      .def("lend", &lend)
      .def("loans", &Dealer::loans)
      .def("release", &Dealer::release)
      .def("withdraw", &Dealer::withdraw)
      .def("held_by", &Dealer::held_by)
      .def("stop", &Dealer::stop)
      .def("close", &Dealer::close);
  py::class_<Seat>(module, "Seat")
      .def(py::init<int, int32_t>())
      .def("die_with_the_dealer", &Seat::die_with_the_dealer)
      .def_property_readonly("stopped", &Seat::stopped)
      .def_property_readonly("rows", &Seat::rows)
      .def_property_readonly("progress",
                             [](const Seat& seat) {
                               return py::memoryview::from_buffer(reinterpret_cast<int64_t*>(&seat.row()), {1}, {8});
                             })
      .def("claim",
           [](Seat& seat, bool eager, uint32_t least_rows) {
             WithoutGil released;
             return seat.claim(eager, least_rows, std::chrono::seconds(10));
           })
      .def("next_row", &Seat::next_row)
      .def("task", [](Seat& seat) { return py::bytes(seat.task(seat.slot())); })
      .def_property_readonly("has_columns", &Seat::has_columns)
      .def("allocate", &Seat::allocate)
      .def("column", &Seat::column)
      .def("memory", [](Seat& seat) { return SharedBytes{seat.memory()}; })
      .def("bring_in", &bring_in)
      .def("has_the_rest", &Seat::has_the_rest)
      .def("deposit", &Seat::deposit)
      .def("parts",
           [](Seat& seat) {
             py::list parts;
             for (const std::string_view part : seat.parts()) parts.append(py::bytes(part));
             return parts;
           })
      .def("finish", &Seat::finish);
}

}  // namespace pyloader
