// Checks Python values against a schema and appends them to columns.
//
// A value of exactly the expected kind is handled here. Any other goes to its node's `coerce`, in Python, which either
// returns it in a form that is handled here or says why it does not fit.

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "bindings/core/bind.h"
#include "bindings/core/unpack.h"
#include "chunk/column_builder.h"

namespace pyloader {
namespace {

// An error on its way out of a sample collects the keys and indices that lead to the value.
template <class Key>
void enclose(const py::error_already_set& error, Key key) {
  if (py::hasattr(error.value(), "enclose")) error.value().attr("enclose")(key);
}

class Appender {
 public:
  virtual ~Appender() = default;
  // Adds a whole row or nothing. Returns the bytes held.
  virtual uint64_t append(py::handle sample) = 0;
  // Takes back the row that was just added.
  virtual void undo() = 0;
  virtual uint64_t rows() const = 0;
  virtual uint64_t bytes() const = 0;
};

class Builder final : public Appender {
 public:
  explicit Builder(std::shared_ptr<CompiledSchema> schema) : schema_(std::move(schema)), columns_(schema_->layout) {}

  uint64_t append(py::handle sample) override {
    rows_before_ = columns_.rows(), bytes_before_ = columns_.bytes();
    try {
      add(schema_->layout, sample.ptr());
    } catch (...) {
      undo();
      throw;
    }
    return columns_.bytes();
  }

  void undo() override { columns_.roll_back(rows_before_, bytes_before_); }
  uint64_t rows() const override { return columns_.rows(); }
  uint64_t bytes() const override { return columns_.bytes(); }

  // For each column: its rows, then its validity, offsets and values as arrays of bytes.
  py::list finish() { return to_python(columns_.finish()); }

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

  template <class Key>
  void add_member(const Layout& node, PyObject* value, Key key) {
    const auto held = py::reinterpret_borrow<py::object>(value);  // A hook may change the container.
    try {
      add(node, value);
    } catch (py::error_already_set& error) {
      enclose(error, key);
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
    if (PyLong_CheckExact(value) && hooks.exact.ptr() == reinterpret_cast<PyObject*>(&PyFloat_Type)) {
      constexpr int64_t kExactInFloat = int64_t{1} << 53;
      int overflow = 0;
      const int64_t whole = PyLong_AsLongLongAndOverflow(value, &overflow);
      if (overflow || whole < -kExactInFloat || whole > kExactInFloat) return false;
      const auto number = static_cast<double>(whole);
      columns_.add_content(node, &number, sizeof number);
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
  uint64_t rows_before_ = 0, bytes_before_ = 0;
};

// Dicts, with a builder for each field. Another can take over all of them but those whose type has widened.
class FieldBuilders final : public Appender {
 public:
  FieldBuilders(py::tuple keys, std::vector<std::shared_ptr<Appender>> fields, py::object coerce, uint64_t rows)
      : keys_(std::move(keys)), fields_(std::move(fields)), coerce_(std::move(coerce)), rows_(rows) {}

  uint64_t append(py::handle sample) override {
    const std::vector<py::object> values = values_of(sample);
    uint64_t held = 0;
    for (size_t i = 0; i < fields_.size(); ++i) {
      try {
        try {
          held += fields_[i]->append(values[i]);
        } catch (const py::error_already_set& error) {
          enclose(error, keys_[i]);
          throw;
        }
      } catch (...) {
        while (i > 0) fields_[--i]->undo();
        throw;
      }
    }
    ++rows_;
    return held;
  }

  void undo() override {
    for (const auto& field : fields_) field->undo();
    --rows_;
  }

  // The keys of the fields that refuse their values.
  py::list misfits(py::handle sample) {
    const std::vector<py::object> values = values_of(sample);
    py::list keys;
    for (size_t i = 0; i < fields_.size(); ++i) {
      try {
        fields_[i]->append(values[i]);
        fields_[i]->undo();
      } catch (const py::error_already_set& error) {
        if (!py::hasattr(error.value(), "enclose")) throw;
        keys.append(keys_[i]);
      }
    }
    return keys;
  }

  uint64_t rows() const override { return rows_; }
  uint64_t bytes() const override {
    uint64_t held = 0;
    for (const auto& field : fields_) held += field->bytes();
    return held;
  }

 private:
  std::vector<py::object> values_of(py::handle sample) const {
    const bool plain = PyDict_CheckExact(sample.ptr()) && py::len(sample) == fields_.size();
    const py::object dict = plain ? py::reinterpret_borrow<py::object>(sample) : coerce_(sample);
    std::vector<py::object> values;
    values.reserve(fields_.size());
    for (const py::handle key : keys_) {
      PyObject* const value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
      if (!value) {
        if (!PyErr_Occurred()) coerce_(dict);  // Raises, naming the keys.
        throw py::error_already_set();
      }
      values.push_back(py::reinterpret_borrow<py::object>(value));
    }
    return values;
  }

  py::tuple keys_;
  std::vector<std::shared_ptr<Appender>> fields_;
  py::object coerce_;
  uint64_t rows_;
};

}  // namespace

void bind_builder(py::module_& module) {
  py::class_<Appender, std::shared_ptr<Appender>>(module, "Appender")
      .def("append", &Appender::append)
      .def_property_readonly("rows", &Appender::rows)
      .def_property_readonly("bytes", &Appender::bytes);
  py::class_<Builder, Appender, std::shared_ptr<Builder>>(module, "Builder")
      .def(py::init<std::shared_ptr<CompiledSchema>>())
      .def("finish", &Builder::finish);
  py::class_<FieldBuilders, Appender, std::shared_ptr<FieldBuilders>>(module, "FieldBuilders")
      .def(py::init<py::tuple, std::vector<std::shared_ptr<Appender>>, py::object, uint64_t>())
      .def("misfits", &FieldBuilders::misfits);
}

}  // namespace pyloader
