#pragma once

#include <pybind11/numpy.h>

#include "bindings/core/schema.h"
#include "bindings/delivery_capsule.h"
#include "chunk/column_builder.h"
#include "gather/gather.h"

namespace pyloader {

// Turns a received batch into the plan's outputs: each a tensor, or a list with a value for each row.
py::list unpack(Batch& batch, const Plan& plan, const CompiledSchema& schema, const Outlet& outlet);

// An array of bytes that owns the buffer.
py::array to_numpy(Buffer buffer);

// For each column: its rows, and its flags, offsets and values.
py::list to_python(std::vector<ColumnBuilder::Buffers> columns);

// Delivers numpy arrays, of the dtypes' carrier types, without torch.
class NumpyOutlet : public Outlet {
 public:
  explicit NumpyOutlet(const CompiledSchema& schema);
};

}  // namespace pyloader
