// The core module's bindings, as one unit: each file alone would spend most of its time on the same pybind11 templates.

#include "bindings/core/builder.cpp"
#include "bindings/core/images.cpp"
#include "bindings/core/iterables.cpp"
#include "bindings/core/module.cpp"
#include "bindings/core/order.cpp"
#include "bindings/core/queue.cpp"
#include "bindings/core/ranges.cpp"
#include "bindings/core/reading.cpp"
#include "bindings/core/schema.cpp"
#include "bindings/core/sources.cpp"
#include "bindings/core/unpack.cpp"
#include "bindings/core/workers.cpp"
