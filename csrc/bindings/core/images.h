#pragma once

#include "bindings/gil.h"
#include "image/steps.h"

namespace pyloader {

// From a list of the dicts that pyloader/transforms/step.py makes.
Steps to_steps(py::handle specs);

}  // namespace pyloader
