#pragma once

#include <pybind11/numpy.h>

#include "bindings/core/schema.h"
#include "bindings/outlet.h"
#include "gather/gather.h"

namespace pyloader {

// Turns a received batch into a list with one entry for each field of the plan: a tensor, a tuple of tensors for a
// ragged field or one with a mask, or a list of the rows' values.
py::list unpack(Batch& batch, const Plan& plan, const CompiledSchema& schema, const Outlet& outlet);

// An array of bytes that owns the buffer.
py::array to_numpy(Buffer buffer);

// Delivers numpy arrays, of the dtypes' carrier types, without torch.
class NumpyOutlet : public Outlet {
 public:
  explicit NumpyOutlet(const CompiledSchema& schema);
};

}  // namespace pyloader
