// Checks Python values against a schema and appends them to columns.
//
// A value of exactly the expected kind is handled here. Any other goes to its node's `coerce`, in Python, which either
// returns it in a form that is handled here or says why it does not fit.

#include <pybind11/numpy.h>

#include "bindings/core/bind.h"
#include "bindings/core/unpack.h"
#include "chunk/column_builder.h"

namespace pyloader {
namespace {

class Builder {
 public:
  explicit Builder(std::shared_ptr<CompiledSchema> schema) : schema_(std::move(schema)), columns_(schema_->layout) {}

  // Adds a whole row or nothing. Returns the bytes held.
  uint64_t append(py::handle sample) {
    const uint64_t rows = columns_.rows(), bytes = columns_.bytes();
    try {
      add(schema_->layout, sample.ptr());
    } catch (...) {
      columns_.roll_back(rows, bytes);
      throw;
    }
    return columns_.bytes();
  }

  uint64_t rows() const { return columns_.rows(); }
  uint64_t bytes() const { return columns_.bytes(); }

  // For each column: its rows, then its validity, offsets and values as arrays of bytes.
  py::list finish() {
    py::list result;
    for (ColumnBuilder::Buffers& column : columns_.finish()) {
      result.append(py::make_tuple(column.rows, to_numpy(std::move(column.validity)),
                                   to_numpy(std::move(column.offsets)), to_numpy(std::move(column.values))));
    }
    return result;
  }

 private:
  void add(const Layout& node, PyObject* value) {
    if (value == Py_None && node.optional) return columns_.add_null(node);
    const Hooks& hooks = (*schema_)[node];
    const bool expected = reinterpret_cast<PyObject*>(Py_TYPE(value)) == hooks.exact.ptr();
    if (!(node.kind == Kind::kNumber ? add_number(node, hooks, value, expected)
                                     : expected && add_content(node, value))) {
      const py::object coerced = checked(PyObject_CallOneArg(hooks.coerce.ptr(), value));
      if (!add_content(node, coerced.ptr())) throw std::logic_error("coerce returned a value of the wrong form");
    }
    columns_.end_row(node);
  }

  // An error on its way out collects the keys and indices that lead to the value.
  template <class Key>
  void add_member(const Layout& node, PyObject* value, Key key) {
    const auto held = py::reinterpret_borrow<py::object>(value);  // A hook may change the container.
    try {
      add(node, value);
    } catch (py::error_already_set& error) {
      if (py::hasattr(error.value(), "enclose")) error.value().attr("enclose")(key);
      throw;
    }
  }

  bool add_number(const Layout& node, const Hooks& hooks, PyObject* value, bool expected) {
    if (hooks.is_integer && (expected || (hooks.takes_ints && PyLong_CheckExact(value)))) {
      int overflow = 0;
      const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
      if (overflow || number < hooks.lowest || number > hooks.highest) return false;
      columns_.add_content(node, &number, node.dtype.size);
      return true;
    }
    if (!expected) return false;
    if (PyFloat_CheckExact(value)) {
      const double number = PyFloat_AS_DOUBLE(value);
      columns_.add_content(node, &number, sizeof number);
      return true;
    }
    if (PyBool_Check(value)) {
      const uint8_t flag = value == Py_True;
      columns_.add_content(node, &flag, 1);
      return true;
    }
    return add_content(node, value);  // A numpy scalar.
  }

  // Returns false, having added nothing, if the value is not in the form that this kind of node takes.
  bool add_content(const Layout& node, PyObject* value) {
    switch (node.kind) {
      case Kind::kNull:
        return false;
      case Kind::kNumber:
      case Kind::kBytes:
        return add_buffer(node, value);
      case Kind::kText:
        return add_text(node, value);
      case Kind::kArray:
      case Kind::kRows:
      case Kind::kShaped:
        return add_array(node, value);
      case Kind::kList:
        return PyList_Check(value) ? add_list(node, value) : add_array(node, value);
      case Kind::kMap:
        return add_map(node, value);
      case Kind::kStruct:
        return add_struct(node, value);
      case Kind::kTuple:
        return add_tuple(node, value);
    }
    return false;
  }

  bool add_buffer(const Layout& node, PyObject* value) {
    Py_buffer view;
    if (PyObject_GetBuffer(value, &view, PyBUF_SIMPLE) != 0) return PyErr_Clear(), false;
    const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
    if (node.kind == Kind::kNumber && view.len != node.dtype.size) return false;
    columns_.add_content(node, view.buf, view.len);
    return true;
  }

  bool add_text(const Layout& node, PyObject* value) {
    Py_ssize_t size = 0;
    const char* text = PyUnicode_AsUTF8AndSize(value, &size);
    if (!text) return PyErr_Clear(), false;
    columns_.add_content(node, text, size);
    return true;
  }

  bool add_array(const Layout& node, PyObject* value) {
    if (!py::array::check_(value)) return false;
    const auto array = py::reinterpret_borrow<py::array>(value);
    const Layout& rows = node.kind == Kind::kShaped ? node.children[1] : node;
    const Layout& elements = node.kind == Kind::kArray ? node : rows.children[0];
    if (!elements.has_elements() || (&elements != &node && elements.optional)) return false;
    if (!(array.flags() & py::array::c_style) || !array.dtype().equal((*schema_)[elements].carrier)) return false;

    const std::span<const py::ssize_t> shape(array.shape(), array.ndim());
    if (node.kind == Kind::kArray) {
      if (!std::ranges::equal(shape, node.shape)) return false;
      columns_.add_content(node, array.data(), array.nbytes());
    } else if (node.kind == Kind::kShaped) {
      const auto fits = [](int64_t found, int64_t wanted) { return wanted < 0 || found == wanted; };
      if (!node.shape.empty() && !std::ranges::equal(shape, node.shape, fits)) return false;
      columns_.add_rows(node.children[0].children[0], shape.data(), shape.size());
      columns_.end_row(node.children[0]);
      columns_.add_rows(elements, array.data(), array.size());
      columns_.end_row(rows);
    } else {
      if (shape.empty() || !std::ranges::equal(shape.subspan(1), elements.shape)) return false;
      columns_.add_rows(elements, array.data(), shape[0]);
    }
    return true;
  }

  bool add_list(const Layout& node, PyObject* list) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); ++i) add_member(node.children[0], PyList_GET_ITEM(list, i), i);
    return true;
  }

  bool add_map(const Layout& node, PyObject* dict) {
    if (!PyDict_Check(dict)) return false;
    const Layout& entry = node.children[0];
    PyObject *key = nullptr, *value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) {
      const auto held_key = py::reinterpret_borrow<py::object>(key), held = py::reinterpret_borrow<py::object>(value);
      add_member(entry.children[0], key, py::handle(key));
      add_member(entry.children[1], value, py::handle(key));
      columns_.end_row(entry);
    }
    return true;
  }

  bool add_struct(const Layout& node, PyObject* dict) {
    const auto count = static_cast<Py_ssize_t>(node.children.size());
    if (!PyDict_Check(dict) || PyDict_GET_SIZE(dict) != count) return false;
    PyObject* const keys = (*schema_)[node].keys.ptr();
    for (Py_ssize_t i = 0; i < count; ++i) {
      PyObject* const value = PyDict_GetItemWithError(dict, PyTuple_GET_ITEM(keys, i));
      if (!value) {
        if (!PyErr_Occurred()) (*schema_)[node].coerce(py::handle(dict));  // Raises, naming the keys.
        throw py::error_already_set();
      }
      add_member(node.children[i], value, py::handle(PyTuple_GET_ITEM(keys, i)));
    }
    return true;
  }

  bool add_tuple(const Layout& node, PyObject* tuple) {
    const auto count = static_cast<Py_ssize_t>(node.children.size());
    if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) != count) return false;
    for (Py_ssize_t i = 0; i < count; ++i) add_member(node.children[i], PyTuple_GET_ITEM(tuple, i), i);
    return true;
  }

  std::shared_ptr<const CompiledSchema> schema_;
  ColumnBuilder columns_;
};

}  // namespace

void bind_builder(py::module_& module) {
  py::class_<Builder>(module, "Builder")
      .def(py::init<std::shared_ptr<CompiledSchema>>())
      .def("append", &Builder::append)
      .def("finish", &Builder::finish)
      .def_property_readonly("rows", &Builder::rows)
      .def_property_readonly("bytes", &Builder::bytes);
}

}  // namespace pyloader
