// Facts about users' iterators that Python code cannot see.

#include "bindings/core/bind.h"

namespace pyloader {

void bind_iterables(py::module_& module) {
  module.def("open_iterator", [](py::handle source) {
    const py::object iterator = checked(PyObject_GetIter(source.ptr()));
    const bool alone = Py_REFCNT(iterator.ptr()) == 1;
    return py::make_tuple(iterator, alone);
  });
  module.def("has_builtin_iter", [](py::handle source) { return Py_TYPE(source.ptr())->tp_iter == PyObject_SelfIter; });
}

}  // namespace pyloader
