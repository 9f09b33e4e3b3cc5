// The only module that sees torch. It is tied to the torch that it was built against.

#include <c10/core/impl/VirtualGuardImpl.h>
#include <pybind11/stl.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/gil.h"
#include "bindings/outlet.h"
#include "transfer/stager.h"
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

// Besides the batches in the queue, the user holds the one in use and often the one before it.
size_t batches_alive(size_t depth) { return depth + 2; }

std::shared_ptr<Link> open_link(const Target& target, size_t threads, std::shared_ptr<TimeTotal> copying) {
  return target.device.is_cpu() ? nullptr : std::make_shared<Link>(target.device, threads, std::move(copying));
}

// The capsule is good for one loop, which takes the outlet out of it.
std::pair<py::capsule, std::shared_ptr<TimeTotal>> open_outlet(const Target& target, size_t threads, size_t depth) {
  auto copying = std::make_shared<TimeTotal>();
  auto delivery = std::make_shared<TensorDelivery>(target.dtypes, target.host, open_link(target, threads, copying),
                                                   batches_alive(depth));
  return {py::capsule(new Outlet{std::move(delivery), take, translate}, Outlet::kCapsuleName,
                      [](void* outlet) { delete static_cast<Outlet*>(outlet); }),
          std::move(copying)};
}

class StagerHandle {
 public:
  StagerHandle(const Target& target, size_t depth, bool copy)
      : stager_(std::make_unique<Stager>(target.host, open_link(target, 1, copying_), batches_alive(depth), copy)) {}

  ~StagerHandle() {
    if (fork_.inherited()) static_cast<void>(stager_.release());
    WithoutGil released;  // This waits for copies in flight.
    stager_.reset();
  }

  void enter_thread(std::optional<c10::Stream> stream) const {
    if (!stream) return;
    stager_->link()->enter_thread();
    c10::impl::VirtualGuardImpl(stream->device_type()).exchangeStream(*stream);
  }

  // `tensors` is made and dropped under the GIL, so no reference that is dropped without it is the last from C++.
  std::vector<at::Tensor> send(const std::vector<at::Tensor>& tensors, const std::vector<bool>& stay,
                               Shipment& shipment) {
    WithoutGil released;
    return stager_->send(tensors, stay, shipment);
  }

  void adopt(const std::vector<at::Tensor>& tensors, Shipment& shipment) const { stager_->adopt(tensors, shipment); }

  std::optional<c10::Stream> side_stream() const {
    return stager_->link() ? std::optional(stager_->link()->stream()) : std::nullopt;
  }

  double copy_seconds() const { return copying_->seconds(); }

 private:
  const ForkWitness fork_;
  std::shared_ptr<TimeTotal> copying_ = std::make_shared<TimeTotal>();
  std::unique_ptr<Stager> stager_;
};

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  py::register_local_exception_translator([](std::exception_ptr error) {
    if (!translate(error)) std::rethrow_exception(error);
  });
  py::class_<Target>(module, "Target", py::module_local())
      .def(py::init<c10::Device, std::vector<at::ScalarType>>())
      .def("open_outlet", &open_outlet)
      .def("open_stager", [](const Target& target, size_t depth, bool copy) {
        return std::make_unique<StagerHandle>(target, depth, copy);
      });
  py::class_<Shipment>(module, "Shipment", py::module_local()).def("receive", &Shipment::receive);
  py::class_<StagerHandle>(module, "Stager", py::module_local())
      .def("enter_thread", &StagerHandle::enter_thread)
      .def_static("new_shipment", [] { return Shipment(); })
      .def("send", &StagerHandle::send)
      .def("adopt", &StagerHandle::adopt)
      .def_property_readonly("side_stream", &StagerHandle::side_stream)
      .def_property_readonly("copy_seconds", &StagerHandle::copy_seconds);
  py::class_<TimeTotal, std::shared_ptr<TimeTotal>>(module, "TimeTotal", py::module_local())
      .def_property_readonly("seconds", &TimeTotal::seconds);
}

}  // namespace pyloader
