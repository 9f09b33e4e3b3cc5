#include "chunk/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <system_error>
#include <utility>

#include "common/descriptor.h"
#include "common/error.h"

namespace pyloader {
namespace {

// Counts the use of something of which the process has only so much. The count guards no data, so it is relaxed.
class Budget {
 public:
  bool take(int64_t limit) {
    if (used_.fetch_add(1, std::memory_order_relaxed) < limit) return true;
    give_back();
    return false;
  }
  void give_back() { used_.fetch_sub(1, std::memory_order_relaxed); }

 private:
  std::atomic<int64_t> used_{0};
};

Budget maps, descriptors;

// We take half of the process's maps and a quarter of its descriptors at most.
const int64_t kMapLimit = [] {
  int64_t system_limit = 0;
  std::ifstream("/proc/sys/vm/max_map_count") >> system_limit;
  return (system_limit > 0 ? system_limit : 65530) / 2;
}();

int64_t descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, 1 << 20) / 4);
}

[[noreturn]] void fail(const std::string& path, int code) {
  if (code == ENOENT) throw DataError(path + " is missing");
  throw StorageError("cannot read " + path + ": " + std::generic_category().message(code));
}

// O_NONBLOCK keeps a named pipe in a chunk's place from blocking the open. Regular files ignore it.
Descriptor open_to_read(const std::string& path) {
  for (;;) {
    if (Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)); file) return file;
    if (errno != EINTR) fail(path, errno);
  }
}

// On these, a lost connection turns a mapped read into SIGBUS, where pread returns an error.
bool on_network_mount(int descriptor) {
  constexpr uint32_t kNfs = 0x6969, kSmb = 0x517b, kCifs = 0xff534d42, kSmb2 = 0xfe534d42, kFuse = 0x65735546,
                     kLustre = 0x0bd00bd0, kCeph = 0x00c36400, kGpfs = 0x47504653, kBeegfs = 0x19830326,
                     kWeka = 0x18031977;
  struct statfs mount{};
  if (fstatfs(descriptor, &mount) != 0) return false;
  for (uint32_t kind : {kNfs, kSmb, kCifs, kSmb2, kFuse, kLustre, kCeph, kGpfs, kBeegfs, kWeka}) {
    if (static_cast<uint32_t>(mount.f_type) == kind) return true;
  }
  return false;
}

void read_fully(int descriptor, const std::string& path, uint64_t offset, size_t size, uint8_t* target) {
  while (size > 0) {
    const ssize_t got = ::pread(descriptor, target, size, static_cast<off_t>(offset));
    if (got == 0) throw DataError(path + " was cut short while it was being read");
    if (got < 0 && errno != EINTR) fail(path, errno);
    if (got > 0) target += got, offset += got, size -= got;
  }
}

int64_t time_of_change(const struct stat& status) {
  return status.st_ctim.tv_sec * 1'000'000'000 + status.st_ctim.tv_nsec;
}

struct stat regular_status(int descriptor, const std::string& path) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) fail(path, errno);
  if (!S_ISREG(status.st_mode)) throw DataError(path + " is not a regular file");
  return status;
}

}  // namespace

uint64_t storage_reads() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_inblock + usage.ru_majflt;
}

bool read_part(const std::string& path, uint64_t offset, uint64_t size, Buffer& target) {
  const Descriptor file = open_to_read(path);
  const uint64_t whole = regular_status(file.get(), path).st_size;
  if (offset > whole || size > whole - offset) return false;
  read_fully(file.get(), path, offset, size, target.extend(size));
  return true;
}

void read_whole_file(const std::string& path, Buffer& target) {
  const Descriptor file = open_to_read(path);
  const uint64_t size = regular_status(file.get(), path).st_size;
  read_fully(file.get(), path, 0, size, target.extend(size));
}

File::File(std::string path, uint64_t size, Access access, std::string shown)
    : path_(std::move(path)), name_(std::move(shown)), size_(size) {
  Descriptor file = open_to_read(path_);
  const struct stat status = regular_status(file.get(), name());
  inode_ = status.st_ino, touched_ = time_of_change(status);
  if (const uint64_t found = status.st_size; found != size) {
    throw DataError(name() + (found < size ? " is cut short" : " is too long") + ": it has " + std::to_string(found) +
                    " bytes, and the manifest says " + std::to_string(size));
  }
  const bool map_it = access == Access::kMap || (access == Access::kAuto && !on_network_mount(file.get()));
  if (map_it && maps.take(kMapLimit)) {
    if (void* address = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.get(), 0); address != MAP_FAILED) {
      map_ = static_cast<const uint8_t*>(address);
      return;
    }
    maps.give_back();
  }
  if (descriptors.take(descriptor_limit())) descriptor_ = file.release();
}

File::~File() {
  if (map_) {
    munmap(const_cast<uint8_t*>(map_), size_);
    maps.give_back();
  }
  if (descriptor_ >= 0) {
    ::close(descriptor_);
    descriptors.give_back();
  }
}

bool File::was_touched() const {
  struct stat status{};
  if (::stat(path_.c_str(), &status) != 0) return false;  // Nobody can write to it any more.
  if (status.st_ino == inode_ && static_cast<uint64_t>(status.st_size) < size_) {
    throw DataError(name() + " was cut short after it was opened");
  }
  return touched_.exchange(time_of_change(status)) != time_of_change(status);
}

void File::announce(uint64_t offset, size_t size) const {
  static const uint64_t page = sysconf(_SC_PAGESIZE);
  if (map_) {
    madvise(const_cast<uint8_t*>(map_) + offset - offset % page, size + offset % page, MADV_WILLNEED);
  } else if (descriptor_ >= 0) {
    posix_fadvise(descriptor_, static_cast<off_t>(offset), static_cast<off_t>(size), POSIX_FADV_WILLNEED);
  }
}

void File::read(uint64_t offset, size_t size, uint8_t* target) const {
  if (size == 0) return;
  if (map_) {
    std::memcpy(target, map_ + offset, size);
  } else if (descriptor_ >= 0) {
    read_fully(descriptor_, name(), offset, size, target);
  } else {
    read_fully(open_to_read(path_).get(), name(), offset, size, target);
  }
}

}  // namespace pyloader
