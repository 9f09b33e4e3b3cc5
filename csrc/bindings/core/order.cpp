#include <pybind11/stl.h>

#include "bindings/core/bind.h"
#include "order/hash.h"
#include "order/schedule.h"

namespace pyloader {

void bind_order(py::module_& module) {
  module.def("derive", &derive);

  py::class_<Order, std::shared_ptr<Order>>(module, "Order");
  py::class_<StoredOrder, Order, std::shared_ptr<StoredOrder>>(module, "StoredOrder").def(py::init<uint64_t>());
  py::class_<FullShuffle, Order, std::shared_ptr<FullShuffle>>(module, "FullShuffle")
      .def(py::init<uint64_t, uint64_t>());

  py::class_<Schedule, std::shared_ptr<Schedule>>(module, "Schedule")
      .def(py::init([](std::shared_ptr<Order> order, uint64_t start, uint64_t batch_size, uint64_t rank,
                       uint64_t world_size, bool drop_last, bool pad_last) {
        return Schedule(std::move(order), {batch_size, rank, world_size, drop_last, pad_last}, start);
      }))
      .def_property_readonly("steps", &Schedule::steps)
      .def("position_after", &Schedule::position_after)
      .def("deal", [](const Schedule& schedule, uint64_t step) {
        Hand hand;
        schedule.deal(step, hand);
        return std::pair(std::move(hand.indices), hand.real);
      });
}

}  // namespace pyloader
