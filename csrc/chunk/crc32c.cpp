#include "chunk/crc32c.h"

#include <array>
#include <bit>

#include "common/buffer.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#define PYLOADER_CRC_TARGET __attribute__((target("sse4.2")))
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define PYLOADER_CRC_TARGET __attribute__((target("+crc")))
#endif

namespace pyloader {
namespace {

static_assert(std::endian::native == std::endian::little, "chunks are little-endian");

using Table = std::array<uint32_t, 256>;

// Polynomials are bit-reflected: the top bit stands for x^0.
constexpr uint32_t times_x(uint32_t value) { return (value >> 1) ^ (value & 1 ? 0x82f63b78 : 0); }

// kSlices[k][b] is the remainder of byte b followed by k zero bytes.
constexpr auto kSlices = [] {
  std::array<Table, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t value = byte;
    for (Table& table : tables) {
      for (int bit = 0; bit < 8; ++bit) value = times_x(value);
      table[byte] = value;
    }
  }
  return tables;
}();

uint32_t add_bytes(uint32_t state, const uint8_t* data, size_t size) {
  for (size_t i = 0; i < size; ++i) state = (state >> 8) ^ kSlices[0][(state ^ data[i]) & 0xff];
  return state;
}

#ifdef PYLOADER_CRC_TARGET

// The instruction takes three cycles and can start every cycle, so three stripes run at once and are then joined.
// Three stripes of this length cover all but 16 bytes of a 16 KiB block in one go.
constexpr size_t kStripe = 5456;

constexpr uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (uint32_t bit = 1u << 31; bit; bit >>= 1, b = times_x(b)) product ^= a & bit ? b : 0;
  return product;
}

// Multiplying a state by this appends a stripe of zeros.
constexpr uint32_t kSkipStripe = [] {
  uint32_t result = 1u << 31, power = 1u << 30;
  for (size_t bits = 8 * kStripe; bits; bits >>= 1, power = multiply(power, power)) {
    if (bits & 1) result = multiply(result, power);
  }
  return result;
}();

#if defined(__x86_64__)
using State = uint64_t;
PYLOADER_CRC_TARGET inline State add_word(State state, const uint8_t* data) {
  return _mm_crc32_u64(state, load_unaligned<uint64_t>(data));
}
bool detect() { return __builtin_cpu_init(), __builtin_cpu_supports("sse4.2"); }
#else
using State = uint32_t;
PYLOADER_CRC_TARGET inline State add_word(State state, const uint8_t* data) {
  return __crc32cd(state, load_unaligned<uint64_t>(data));
}
bool detect() { return getauxval(AT_HWCAP) & HWCAP_CRC32; }
#endif

PYLOADER_CRC_TARGET uint32_t crc32c_hardware(const uint8_t* data, size_t size) {
  State state = ~0u;
  for (; size >= 3 * kStripe; data += 3 * kStripe, size -= 3 * kStripe) {
    State second = 0, third = 0;
    for (size_t i = 0; i < kStripe; i += 8) {
      state = add_word(state, data + i);
      second = add_word(second, data + kStripe + i);
      third = add_word(third, data + 2 * kStripe + i);
    }
    state = multiply(kSkipStripe, multiply(kSkipStripe, state) ^ second) ^ third;
  }
  for (; size >= 8; data += 8, size -= 8) state = add_word(state, data);
  return ~add_bytes(state, data, size);
}

const bool kAccelerated = detect();

#else

constexpr bool kAccelerated = false;
constexpr auto crc32c_hardware = crc32c_portable;

#endif

}  // namespace

uint32_t crc32c_portable(const uint8_t* data, size_t size) {
  uint32_t state = ~0u;
  for (; size >= 8; data += 8, size -= 8) {
    const uint64_t word = load_unaligned<uint64_t>(data) ^ state;
    state = 0;
    for (int k = 0; k < 8; ++k) state ^= kSlices[7 - k][(word >> (8 * k)) & 0xff];
  }
  return ~add_bytes(state, data, size);
}

uint32_t crc32c(const uint8_t* data, size_t size) {
  return kAccelerated ? crc32c_hardware(data, size) : crc32c_portable(data, size);
}

bool crc32c_is_accelerated() { return kAccelerated; }

}  // namespace pyloader
