#pragma once

#include <vector>

#include "bindings/gil.h"
#include "chunk/layout.h"

namespace pyloader {

// The Python side of one Layout node. pyloader/schema/layout.py says what each member means.
struct Hooks {
  py::object keys, finish, coerce, exact, carrier;
  bool is_integer = false, takes_ints = false;
  int64_t lowest = 0, highest = 0;
};

// A tree of Python `Node`s, read once into C++.
struct CompiledSchema {
  explicit CompiledSchema(py::handle root);

  const Hooks& operator[](const Layout& node) const { return hooks[node.column]; }

  std::vector<Hooks> hooks;
  Layout layout;
};

DType to_dtype(py::handle dtype);
DType named_dtype(const char* name);

}  // namespace pyloader
