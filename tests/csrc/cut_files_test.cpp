// Files that another program cuts short or saves again while they are mapped.

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "check.h"
#include "chunk/files_read.h"
#include "common/error.h"

namespace pyloader {
namespace {

class Scratch {
 public:
  explicit Scratch(size_t size) { save(size, 'a'); }
  ~Scratch() { std::filesystem::remove(path); }

  void save(size_t size, char fill) const { std::ofstream(path, std::ios::binary) << std::string(size, fill); }

  const std::string path = std::filesystem::temp_directory_path() / ("pyloader-cut-" + std::to_string(getpid()));
};

// As a source and a batch would.
std::string read_all(const Bytes& bytes, const File& file) {
  std::string content;
  FilesRead::while_unchanged([&] {
    FilesRead::current()->note(bytes);
    content.assign(reinterpret_cast<const char*>(file.map()), file.size());
  });
  return content;
}

TEST(a_cut_of_any_size_is_seen_with_no_system_call) {
  for (const size_t size : {100, 4096, 200'000}) {
    for (const size_t left : {size_t{0}, size / 2, size - 1}) {
      const Scratch scratch(size);
      const File file(scratch.path);
      CHECK(!file.is_lost());
      std::filesystem::resize_file(scratch.path, left);
      CHECK(file.is_lost());
    }
    const Scratch scratch(size);
    const File file(scratch.path);
    scratch.save(size, 'b');
    CHECK(file.is_lost());
  }
}

TEST(threads_get_the_old_bytes_or_an_error) {
  constexpr size_t kSize = 300'000;
  for (int round = 0; round < 20; ++round) {
    const Scratch scratch(kSize);
    const auto file = std::make_shared<const File>(scratch.path);
    const Bytes bytes("bytes", {file});
    std::atomic<int> reads{0};
    std::vector<std::jthread> threads;
    for (int i = 0; i < 3; ++i) {
      threads.emplace_back([&] {
        const std::string message = message_of<DataError>([&] {
          for (;; ++reads) CHECK(read_all(bytes, *file) == std::string(kSize, 'a'));
        });
        CHECK(message.starts_with(scratch.path + " was changed"));
      });
    }
    while (reads < round) std::this_thread::yield();
    scratch.save(round % 2 ? kSize : 10, 'b');
  }
}

TEST(other_bus_errors_reach_the_handler_that_was_displaced) {
  const pid_t child = fork();
  if (child == 0) {
    signal(SIGBUS, [](int) { _exit(7); });
    {
      const Scratch scratch(10'000);
      const File file(scratch.path);
      scratch.save(0, 'b');
      CHECK(file.is_lost());
    }
    raise(SIGBUS);
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 7);
}

}  // namespace
}  // namespace pyloader
