// Fast paths for plain items: those that hold only exact dicts, lists and tuples, Python's scalars and strings, and
// ordinary tensors and arrays. For any other item each function returns a null object, or false, and Python takes over.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "bindings/gil.h"

namespace pyloader {

// Above this, copying a tensor is worth dropping the GIL for.
constexpr size_t kSmallBytes = size_t{64} << 10;

// The tensor in `value`. Null unless it is a strided torch.Tensor, of no subclass, that needs no gradient.
const at::Tensor* plain_tensor(py::handle value);

// Copies an item's containers. Scalars and strings are kept, and every other value is replaced by `change(value)`.
py::object rebuilt(py::handle item, const std::function<py::object(py::handle)>& change);

// Makes sure that nobody else can change the list's last item, by copying it if it is shared and small. Else false.
bool own_last(const py::list& items);

// What torch's default_collate makes of such items, if they are all alike.
py::object collate(const py::list& items);

}  // namespace pyloader
