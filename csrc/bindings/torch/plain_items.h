// Items that hold only exact dicts, lists and tuples, Python's atoms, and ordinary tensors and arrays.
//
// Each function gives a null object, or false, for any other item, which then takes the general way, in Python.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "bindings/gil.h"

namespace pyloader {

// Above this, copying a tensor is worth dropping the GIL for.
constexpr size_t kSmallBytes = size_t{64} << 10;

// Null unless it is a strided torch.Tensor, of no subclass, that needs no gradient.
const at::Tensor* plain_tensor(py::handle value);

// New containers around the same atoms, and around what `change` makes of each other value.
py::object rebuilt(py::handle item, const std::function<py::object(py::handle)>& change);

// Makes a list's last item one that nobody else can change: it is so already, or it is small and is copied. Else false.
bool own_last(const py::list& items);

// What torch's default_collate makes of such items, if they are all alike.
py::object collate(const py::list& items);

}  // namespace pyloader
