// The limit: a bare shuffled row copy from a mapped file into one reused buffer for each thread.
// Usage: limit FILE ROW_BYTES BATCH THREADS EPOCHS TUNED. It copies by memcpy, or with TUNED as pyloader does.
// Prints each epoch's seconds. Shuffling is not timed.

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "common/row_copy.h"

using pyloader::kRowsAtOnce;

int main(int count, char** arguments) {
  if (count != 7) return 2;
  const size_t bytes = std::filesystem::file_size(arguments[1]), row = std::stoul(arguments[2]),
               batch = std::stoul(arguments[3]), threads = std::stoul(arguments[4]), epochs = std::stoul(arguments[5]);
  const bool tuned = std::stoul(arguments[6]);
  const auto* data =
      static_cast<uint8_t*>(mmap(nullptr, bytes, PROT_READ, MAP_SHARED, open(arguments[1], O_RDONLY), 0));
  if (data == MAP_FAILED) return 1;
  std::vector<size_t> order(bytes / row);
  std::iota(order.begin(), order.end(), 0);
  // Aligned and on huge pages: memcpy into a buffer from malloc is several times slower on some processors.
  std::vector<uint8_t*> buffers(threads);
  const size_t huge = 2 << 20, buffer_bytes = (batch * row / huge + 1) * huge;
  for (uint8_t*& buffer : buffers)
    madvise(buffer = static_cast<uint8_t*>(std::aligned_alloc(huge, buffer_bytes)), buffer_bytes, MADV_HUGEPAGE);
  std::mt19937_64 random;

  for (size_t epoch = 0; epoch < epochs; ++epoch) {
    std::shuffle(order.begin(), order.end(), random);
    std::atomic<size_t> next{0};
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> workers;
      for (uint8_t* target : buffers) {
        workers.emplace_back([&, target] {
          for (size_t first; (first = next.fetch_add(batch)) < order.size();) {
            const size_t end = std::min(first + batch, order.size());
            size_t i = first;
            for (; tuned && i + kRowsAtOnce <= end; i += kRowsAtOnce) {
              pyloader::LongRow rows[kRowsAtOnce];
              for (size_t k = 0; k < kRowsAtOnce; ++k) {
                const size_t later = order[std::min(i + k + kRowsAtOnce, end - 1)];
                rows[k] = {data + order[i + k] * row, reinterpret_cast<uintptr_t>(data + later * row)};
              }
              pyloader::copy_rows<kRowsAtOnce>(target + (i - first) * row, rows, row,
                                               batch * row >= pyloader::kBypassCacheBytes);
            }
            for (; i < end; ++i) std::memcpy(target + (i - first) * row, data + order[i] * row, row);
            asm volatile("" : : "r"(target) : "memory");  // The copies must happen.
          }
        });
      }
    }
    std::printf("%.9f\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
}
