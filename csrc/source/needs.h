// Reads the part of a chunk that some samples need, before they are gathered.
#pragma once

#include <vector>

#include "source/source.h"

namespace pyloader {

// About how much must be read for it.
uint64_t bytes_of(const Need& need);

// Joins needs that lie close together, and cuts long ones, so that each is worth one request to storage.
std::vector<Need> as_requests(std::vector<Need> needs);

// Brings these nodes of the rows into memory, checked. They stay there while `pins` lasts, unless they are mapped.
void read_ahead(const Need& need, const Nodes& nodes, Pins& pins);

}  // namespace pyloader
