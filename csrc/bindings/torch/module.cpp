// The only module that sees torch. It is tied to the torch that it was built against.

#include <pybind11/stl.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/gil.h"
#include "bindings/outlet.h"
#include "transfer/tensor_delivery.h"

namespace pyloader {
namespace {

bool translate(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(error);
    return true;
  } catch (...) {
    return false;
  }
}

PyObject* take(Parcel& parcel, size_t tensor) {
  return THPVariable_Wrap(static_cast<TensorParcel&>(parcel).take(tensor));
}

// Where one loader's batches go. It keeps recycled host memory from one loop to the next.
struct Target {
  c10::Device device;
  std::vector<at::ScalarType> dtypes;
  std::shared_ptr<HostPool> host = HostPool::create();
};

// The capsule is good for one loop, which takes the outlet out of it.
std::pair<py::capsule, std::shared_ptr<TimeTotal>> open_outlet(const Target& target, size_t threads, size_t depth) {
  auto copying = std::make_shared<TimeTotal>();
  auto link = target.device.is_cpu() ? nullptr : std::make_shared<Link>(target.device, threads, copying);
  // Besides those in the queue, the user holds the batch in use and often the one before it.
  auto delivery = std::make_shared<TensorDelivery>(target.dtypes, target.host, std::move(link), depth + 2);
  return {py::capsule(new Outlet{std::move(delivery), take, translate}, Outlet::kCapsuleName,
                      [](void* outlet) { delete static_cast<Outlet*>(outlet); }),
          std::move(copying)};
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  py::register_local_exception_translator([](std::exception_ptr error) {
    if (!translate(error)) std::rethrow_exception(error);
  });
  py::class_<Target>(module, "Target", py::module_local())
      .def(py::init<c10::Device, std::vector<at::ScalarType>>())
      .def("open_outlet", &open_outlet);
  py::class_<TimeTotal, std::shared_ptr<TimeTotal>>(module, "TimeTotal", py::module_local())
      .def_property_readonly("seconds", &TimeTotal::seconds);
}

}  // namespace pyloader
