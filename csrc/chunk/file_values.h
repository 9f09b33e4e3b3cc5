// Files that hold numbers. A decoder cannot stand for them, since their columns have no room for a link.
#pragma once

#include <string_view>

#include "chunk/column_builder.h"

namespace pyloader {

// Adds a row to a column of numbers or arrays: an integer from its digits, or an array from a .npy file. The DataError
// for a file that does not fit the column does not name it.
void add_file_value(std::string_view file, const Layout& node, ColumnBuilder& builder);

}  // namespace pyloader
