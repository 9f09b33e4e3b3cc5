#pragma once

#include <cstddef>
#include <cstdint>

namespace pyloader {

// CRC32C (Castagnoli), with the processor's instruction where it has one.
uint32_t crc32c(const uint8_t* data, size_t size);

// The same value on any processor.
uint32_t crc32c_portable(const uint8_t* data, size_t size);

bool crc32c_is_accelerated();

}  // namespace pyloader
