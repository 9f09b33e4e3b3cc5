#include "bindings/torch/plain_items.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <cstring>
#include <string_view>

namespace pyloader {
namespace {

constexpr int kMaxDepth = 20;

bool is_text(PyObject* value) { return PyUnicode_CheckExact(value) || PyBytes_CheckExact(value); }
bool is_sequence(PyObject* value) { return PyList_CheckExact(value) || PyTuple_CheckExact(value); }

bool is_atom(PyObject* value) {
  return is_text(value) || PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyBool_Check(value) ||
         value == Py_None;
}

// Whether all of an item's memory can be reached only through the one reference to the item.
bool is_unshared(PyObject* item, int depth) {
  if (is_atom(item)) return true;
  if (Py_REFCNT(item) != 1 || depth > kMaxDepth) return false;
  const auto unshared = [&](PyObject* member) { return is_unshared(member, depth + 1); };
  if (is_sequence(item))
    return std::all_of(PySequence_Fast_ITEMS(item), PySequence_Fast_ITEMS(item) + Py_SIZE(item), unshared);
  if (PyDict_CheckExact(item)) {
    PyObject* member = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(item, &place, nullptr, &member);) {
      if (!unshared(member)) return false;
    }
    return true;
  }
  const at::Tensor* tensor = plain_tensor(item);
  if (!tensor || !tensor->is_cpu() || tensor->use_count() != 1 || !tensor->has_storage()) return false;
  // Any other memory is borrowed, or is shared with other processes.
  const c10::Storage& storage = tensor->storage();
  return storage.use_count() == 1 && storage.resizable() &&
         storage.data_ptr().get_deleter() == c10::GetDefaultCPUAllocator()->raw_deleter();
}

py::object rebuilt(PyObject* item, const std::function<py::object(py::handle)>& change, int depth) {
  if (is_atom(item)) return py::reinterpret_borrow<py::object>(item);
  if (depth > kMaxDepth) return {};
  if (PyDict_CheckExact(item)) {
    const auto copy = checked(PyDict_Copy(item)).cast<py::dict>();
    for (const auto [key, member] : copy) {
      const py::object changed = rebuilt(member.ptr(), change, depth + 1);
      if (!changed) return {};
      if (!changed.is(member)) copy[key] = changed;
    }
    return copy;
  }
  if (!is_sequence(item)) return change(item);
  const py::object copy = checked(PySequence_List(item));
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(copy.ptr()); ++i) {
    py::object changed = rebuilt(PyList_GET_ITEM(copy.ptr(), i), change, depth + 1);
    if (!changed) return {};
    PyList_SetItem(copy.ptr(), i, changed.release().ptr());
  }
  return PyTuple_CheckExact(item) ? checked(PyList_AsTuple(copy.ptr())) : copy;
}

// A view of the bytes of a number, tensor or numpy array. False unless they are small, contiguous and on the host.
class SmallArray {
 public:
  explicit SmallArray(PyObject* value) {
    int overflow = 0;
    if (PyBool_Check(value)) {
      hold(value == Py_True, at::kBool);
    } else if (PyFloat_CheckExact(value)) {
      hold(PyFloat_AS_DOUBLE(value), at::kDouble);
    } else if (PyLong_CheckExact(value)) {
      if (const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow); !overflow) hold(number, at::kLong);
    } else if (const at::Tensor* tensor = plain_tensor(value)) {
      if (tensor->is_cpu() && tensor->is_contiguous() && !tensor->is_conj() && !tensor->is_neg() &&
          tensor->has_storage() && tensor->storage().data()) {
        data = tensor->const_data_ptr(), bytes = tensor->nbytes(), dtype = tensor->scalar_type();
        sizes = tensor->sizes();
      }
    } else if (std::string_view(Py_TYPE(value)->tp_name).starts_with("numpy.")) {
      view_numpy(value);
    }
  }
  SmallArray(const SmallArray&) = delete;
  ~SmallArray() { PyBuffer_Release(&view_); }

  explicit operator bool() const { return dtype != at::ScalarType::Undefined && bytes > 0 && bytes <= kSmallBytes; }

  const void* data = nullptr;
  size_t bytes = 0;
  at::ScalarType dtype = at::ScalarType::Undefined;
  at::IntArrayRef sizes;
  bool is_array = false;

 private:
  template <class Number>
  void hold(Number number, at::ScalarType type) {
    data = std::memcpy(&held_, &number, bytes = sizeof number), dtype = type;
  }

  void view_numpy(PyObject* value) {
    if (PyObject_GetBuffer(value, &view_, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) return PyErr_Clear();
    static constexpr std::string_view kCodes = "?Bbhilefd";
    static constexpr at::ScalarType kTypes[] = {at::kBool, at::kByte, at::kChar,  at::kShort, at::kInt,
                                                at::kLong, at::kHalf, at::kFloat, at::kDouble};
    const size_t code = std::strlen(view_.format) == 1 ? kCodes.find(*view_.format) : kCodes.npos;
    is_array = std::string_view(Py_TYPE(value)->tp_name) == "numpy.ndarray";
    if (code == kCodes.npos || (!is_array && view_.ndim > 0)) return;  // Dates and strings show as bytes.
    data = view_.buf, bytes = view_.len, dtype = kTypes[code], sizes = at::IntArrayRef(view_.shape, view_.ndim);
  }

  int64_t held_ = 0;
  Py_buffer view_ = {};
};

at::Tensor new_tensor(at::IntArrayRef sizes, at::ScalarType dtype) { return at::detail::empty_cpu(sizes, dtype); }

using Column = c10::SmallVector<PyObject*, 32>;

py::object stacked(const Column& rows) {
  const SmallArray first(rows[0]);
  if (!first || first.sizes.size() > 16) return {};
  c10::SmallVector<int64_t, 8> sizes{static_cast<int64_t>(rows.size())};
  sizes.append(first.sizes.begin(), first.sizes.end());
  at::Tensor batch = new_tensor(sizes, first.dtype);
  auto* into = static_cast<uint8_t*>(batch.mutable_data_ptr());
  for (PyObject* value : rows) {
    const SmallArray row(value);
    if (row.dtype != first.dtype || row.sizes != first.sizes) return {};
    into = std::copy_n(static_cast<const uint8_t*>(row.data), row.bytes, into);
  }
  return checked(THPVariable_Wrap(std::move(batch)));
}

// As in torch, strings are collated into a tuple if they are members of a sequence, and otherwise into a list.
py::object collated(const Column& rows, bool in_sequence, int depth) {
  PyObject* const first = rows[0];
  if (depth > kMaxDepth || !std::ranges::all_of(rows, [&](PyObject* row) { return Py_TYPE(row) == Py_TYPE(first); })) {
    return {};
  }
  Column members(rows.size());
  if (is_text(first)) {
    py::list texts;
    for (PyObject* row : rows) texts.append(row);
    return in_sequence ? py::tuple(texts) : py::object(texts);
  }
  if (PyDict_CheckExact(first)) {
    py::dict batch;
    for (const auto [key, _] : py::reinterpret_borrow<py::dict>(first)) {
      if (!PyUnicode_CheckExact(key.ptr())) return {};
      for (size_t i = 0; i < rows.size(); ++i) {
        if (!(members[i] = PyDict_GetItem(rows[i], key.ptr()))) return {};
      }
      const py::object member = collated(members, false, depth + 1);
      if (!member) return {};
      batch[key] = member;
    }
    return batch;
  }
  if (!is_sequence(first)) return stacked(rows);
  if (!std::ranges::all_of(rows, [&](PyObject* row) { return Py_SIZE(row) == Py_SIZE(first); })) return {};
  py::list batch;
  for (Py_ssize_t place = 0; place < Py_SIZE(first); ++place) {
    for (size_t i = 0; i < rows.size(); ++i) members[i] = PySequence_Fast_GET_ITEM(rows[i], place);
    const py::object member = collated(members, true, depth + 1);
    if (!member) return {};
    batch.append(member);
  }
  return batch;
}

}  // namespace

const at::Tensor* plain_tensor(py::handle value) {
  if (reinterpret_cast<PyObject*>(Py_TYPE(value.ptr())) != THPVariableClass) return nullptr;
  const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
  const bool odd = tensor.requires_grad() || tensor.is_nested() || tensor.is_quantized();
  return odd || tensor.layout() != at::kStrided ? nullptr : &tensor;
}

py::object rebuilt(py::handle item, const std::function<py::object(py::handle)>& change) {
  return rebuilt(item.ptr(), change, 0);
}

bool own_last(const py::list& items) {
  if (items.empty()) return true;
  PyObject* const item = PyList_GET_ITEM(items.ptr(), items.size() - 1);
  if (is_unshared(item, 0)) return true;
  const py::object owned = rebuilt(item, [](py::handle value) -> py::object {
    const SmallArray numbers(value.ptr());
    if (!numbers) return {};
    if (!plain_tensor(value))
      return numbers.is_array ? value.attr("copy")() : py::reinterpret_borrow<py::object>(value);
    at::Tensor copy = new_tensor(numbers.sizes, numbers.dtype);
    std::memcpy(copy.mutable_data_ptr(), numbers.data, numbers.bytes);
    return checked(THPVariable_Wrap(std::move(copy)));
  });
  if (owned) items[items.size() - 1] = owned;
  return static_cast<bool>(owned);
}

py::object collate(const py::list& items) {
  PyObject** const rows = PySequence_Fast_ITEMS(items.ptr());
  return items.empty() ? py::object() : collated(Column(rows, rows + items.size()), false, 0);
}

}  // namespace pyloader
