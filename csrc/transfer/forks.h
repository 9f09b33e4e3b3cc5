#pragma once

#include <c10/core/Storage.h>

namespace pyloader {

// Makes a forked child leak this memory instead of freeing it.
//
// torch frees memory that several streams have used by calling the device. A child may not, and would abort: a worker
// process does so when its garbage collector finds a batch of its parent's in a cycle. A deleter of our own would be
// simpler, but torch's `record_stream` silently ignores memory that has one.
void leak_in_children(const c10::Storage& storage);

}  // namespace pyloader
