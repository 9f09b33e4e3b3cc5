// The only module that sees torch. It is tied to the torch that it was built against.

#include <pybind11/stl.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/delivery_capsule.h"
#include "bindings/gil.h"
#include "bindings/torch/plain_items.h"
#include "transfer/forks.h"
#include "transfer/registration.h"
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

PyObject* take(BatchBuffers& buffers, size_t tensor) {
  return THPVariable_Wrap(static_cast<TensorBuffers&>(buffers).take(tensor));
}

// Where one loader's batches go. It keeps recycled host memory from one loop to the next.
struct Target {
  c10::Device device;
  std::vector<at::ScalarType> dtypes;
  std::shared_ptr<HostPool> host = HostPool::create();
};

std::shared_ptr<Link> open_link(const Target& target, size_t threads, std::shared_ptr<TransferState> state) {
  return target.device.is_cpu() ? nullptr : std::make_shared<Link>(target.device, threads, std::move(state));
}

// The capsule is good for one loop, which takes the outlet out of it.
py::capsule open_outlet(const Target& target, const std::shared_ptr<TransferState>& state, size_t threads) {
  auto delivery =
      std::make_shared<TensorDelivery>(target.dtypes, target.host, open_link(target, threads, state), state);
  return {new Outlet{std::move(delivery), take, translate}, Outlet::kCapsuleName,
          [](void* outlet) { delete static_cast<Outlet*>(outlet); }};
}

class StagerHandle {
 public:
  StagerHandle(const Target& target, const std::shared_ptr<TransferState>& state, size_t threads, bool copy)
      : stager_(std::make_unique<Stager>(target.host, open_link(target, 1, state), state, threads, copy)) {}

  ~StagerHandle() {
    if (fork_.inherited()) {
      static_cast<void>(stager_.release());
    } else if (stager_->borrowed()) {
      WithoutGil released;
      stager_->borrowed()->wait_for_all();
    }
  }

  // `tensors` is made and dropped under the GIL, so no reference that is dropped without it is the last from C++.
  std::vector<at::Tensor> send(const std::vector<at::Tensor>& tensors, const std::vector<bool>& stay,
                               PendingCopy& pending) {
    if (stager_->borrowed()) stager_->borrowed()->release_copied();
    size_t bytes = 0;
    for (const at::Tensor& tensor : tensors) bytes += tensor.is_cpu() ? tensor.nbytes() : kSmallBytes + 1;
    std::optional<WithoutGil> released;
    if (stager_->link() || bytes > kSmallBytes) released.emplace();
    return stager_->send(tensors, stay, pending);
  }

  // Sends the tensors of a plain item (see plain_items.h). Returns the new item and its PendingCopy, else None.
  py::object send_plain(py::handle item) {
    std::vector<at::Tensor> tensors;
    const py::object held = rebuilt(item, [&](py::handle value) -> py::object {
      const at::Tensor* tensor = plain_tensor(value);
      if (!tensor) return {};
      tensors.push_back(*tensor);
      return py::reinterpret_borrow<py::object>(value);
    });
    if (!held) return py::none();
    PendingCopy pending;
    const std::vector<at::Tensor> sent = send(tensors, std::vector<bool>(tensors.size()), pending);
    const py::object moved = rebuilt(held, [next = sent.begin()](py::handle) mutable { return py::cast(*next++); });
    return py::make_tuple(moved, std::move(pending));
  }

  void adopt(const std::vector<at::Tensor>& tensors, PendingCopy& pending) const {
    WithoutGil released;
    stager_->adopt(tensors, pending);
  }

  std::optional<c10::Stream> side_stream() const {
    return stager_->link() ? std::optional(stager_->link()->stream()) : std::nullopt;
  }

 private:
  const ForkWitness fork_;
  std::unique_ptr<Stager> stager_;
};

// Keeps a buffer of bytes pinned.
struct Pinned {
  Pinned(c10::Device device, const py::buffer& bytes) : view(bytes.request()) {
    WithoutGil released;
    registration.emplace(device, view.ptr, static_cast<size_t>(view.size));
  }

  py::buffer_info view;
  std::optional<Registration> registration;
};

// Lets a stream use a tensor that was made on another.
void share_with(const at::Tensor& tensor, c10::Stream stream) {
  tensor.record_stream(stream);
  leak_in_children(tensor.storage());
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  py::register_local_exception_translator([](std::exception_ptr error) {
    if (!translate(error)) std::rethrow_exception(error);
  });
  module.def("enter_thread", &enter_thread);
  module.def("share_with", &share_with);
  module.def("own_last", &own_last);
  module.def("collate", [](const py::list& items) {
    const py::object batch = collate(items);
    return batch ? batch : py::none();
  });
  py::class_<Target>(module, "Target", py::module_local())
      .def(py::init<c10::Device, std::vector<at::ScalarType>>())
      .def("open_outlet", &open_outlet)
      .def("open_stager", [](const Target& target, const std::shared_ptr<TransferState>& state, size_t threads,
                             bool copy) { return std::make_unique<StagerHandle>(target, state, threads, copy); });
  py::class_<TransferState, std::shared_ptr<TransferState>>(module, "TransferState", py::module_local())
      .def(py::init<size_t, size_t>())
      .def_property_readonly("room", [](const TransferState& state) { return state.limit.ahead(); })
      .def_property_readonly("copy_seconds", [](const TransferState& state) { return state.copying.seconds(); })
      .def_property_readonly("held_seconds", [](const TransferState& state) { return state.held_back.seconds(); });
  py::class_<Pinned>(module, "Pinned", py::module_local()).def(py::init<c10::Device, const py::buffer&>());
  py::class_<PendingCopy>(module, "PendingCopy", py::module_local())
      .def("receive", &PendingCopy::receive)
      .def_property_readonly("held_back", &PendingCopy::held_back);
  py::class_<StagerHandle>(module, "Stager", py::module_local())
      .def_static("new_pending_copy", [] { return PendingCopy(); })
      .def("send", &StagerHandle::send)
      .def("send_plain", &StagerHandle::send_plain)
      .def("adopt", &StagerHandle::adopt)
      .def_property_readonly("side_stream", &StagerHandle::side_stream);
}

}  // namespace pyloader
