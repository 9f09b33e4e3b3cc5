#pragma once

#include "bindings/gil.h"

namespace pyloader {

void bind_order(py::module_& module);
void bind_sources(py::module_& module);
void bind_chunks(py::module_& module);
void bind_reading(py::module_& module);
void bind_ranges(py::module_& module);
void bind_images(py::module_& module);
void bind_av(py::module_& module);
void bind_queue(py::module_& module);
void bind_iterables(py::module_& module);
void bind_workers(py::module_& module);
void bind_builder(py::module_& module);

}  // namespace pyloader
