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

#include "common/error.h"
#include "order/hash.h"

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

const uint64_t kPageBytes = sysconf(_SC_PAGESIZE);
constexpr uint64_t kAnnouncedBytes = 1 << 20;  // The kernel ignores the rest of a range that is too long for a device.

Budget maps, marks, descriptors;

// Chunks take half of the process's maps and a quarter of its descriptors at most. Marks take an eighth of its maps.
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
  if (code == ENOENT || code == ENOTDIR || code == ENAMETOOLONG || code == ELOOP) throw DataError(path + " is missing");
  throw StorageError("cannot read " + path + ": " + std::generic_category().message(code));
}

// O_NONBLOCK keeps a named pipe in a chunk's place from blocking the open. Regular files ignore it.
Descriptor open_to_read(const std::string& path) {
  for (;;) {
    if (Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)); file) return file;
    if (errno != EINTR) fail(path, errno);
  }
}

// On these, a lost connection would lose a mapped file for good, where pread fails only once.
bool is_network_mount(int descriptor) {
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

// A change of a file's owner or links must not lose it. For a chunk, that only has its blocks checked again.
int64_t time_of_change(const struct stat& status, bool is_foreign) {
  const timespec time = is_foreign ? status.st_mtim : status.st_ctim;
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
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

void fault_in(std::span<const uint8_t> mapped) {
  constexpr uintptr_t kFaultBytes = 64 << 10;  // The kernel maps this much around a fault.
  const auto begin = reinterpret_cast<uintptr_t>(mapped.data()), end = begin + mapped.size();
  for (uintptr_t at = begin - begin % kPageBytes; at < end; at += kAnnouncedBytes) {
    madvise(reinterpret_cast<void*>(at), std::min(kAnnouncedBytes, end - at), MADV_WILLNEED);
  }
  for (uintptr_t at = begin; at < end; at += kFaultBytes - at % kFaultBytes) *reinterpret_cast<volatile uint8_t*>(at);
}

void announce_part(const std::string& path, uint64_t offset, uint64_t size) {
  const Descriptor file = open_to_read(path);
  for (uint64_t done = 0; done < size; done += kAnnouncedBytes) {
    posix_fadvise(file.get(), offset + done, std::min(kAnnouncedBytes, size - done), POSIX_FADV_WILLNEED);
  }
}

OpenFile::OpenFile(std::string path)
    : path_(std::move(path)), file_(open_to_read(path_)), size_(regular_status(file_.get(), path_).st_size) {}

void OpenFile::read(uint64_t offset, size_t size, uint8_t* target) const {
  read_fully(file_.get(), path_, offset, size, target);
}

uint64_t OpenFile::stamp() const {
  const struct stat status = regular_status(file_.get(), path_);
  uint64_t stamp = std::hash<std::string>()(path_);
  for (const int64_t part : {int64_t(status.st_ino), status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                             status.st_ctim.tv_sec, status.st_ctim.tv_nsec}) {
    stamp = derive(stamp, part);
  }
  return stamp;
}

bool read_part(const std::string& path, uint64_t offset, uint64_t size, Buffer& target) {
  const OpenFile file(path);
  if (offset > file.size() || size > file.size() - offset) return false;
  file.read(offset, size, target.extend(size));
  return true;
}

void read_whole_file(const std::string& path, Buffer& target) {
  const OpenFile file(path);
  file.read(0, file.size(), target.extend(file.size()));
}

Descriptor File::open() {
  Descriptor file = open_to_read(path_);
  const struct stat status = regular_status(file.get(), name());
  size_ = status.st_size, inode_ = status.st_ino, touched_ = time_of_change(status, is_foreign_);
  on_network_mount_ = is_network_mount(file.get());
  return file;
}

void File::try_to_map(int descriptor) {
  const bool marked = marks.take(kMapLimit / 4);
  map_ = GuardedMap::create(descriptor, size_, marked);
  if (marked && !map_) marks.give_back();
}

File::File(std::string path, uint64_t size, Access access, std::string shown)
    : path_(std::move(path)), name_(std::move(shown)) {
  Descriptor file = open();
  if (size_ != size) {
    throw DataError(name() + (size_ < size ? " is cut short" : " is too long") + ": it has " + std::to_string(size_) +
                    " bytes, and the manifest says " + std::to_string(size));
  }
  const bool map_it = access == Access::kMap || (access == Access::kAuto && !on_network_mount_);
  if (map_it && size_ > 0 && maps.take(kMapLimit)) {
    try_to_map(file.get());
    if (map_) return;
    maps.give_back();
  }
  if (descriptors.take(descriptor_limit())) descriptor_ = file.release();
}

File::File(std::string path) : is_foreign_(true), path_(std::move(path)) {
  const Descriptor file = open();
  if (size_ == 0) return;
  try_to_map(file.get());
  if (!map_) {
    throw StorageError("cannot map " + path_ + ": " + std::generic_category().message(errno) +
                       ". For tens of thousands of files, raise vm.max_map_count or run pyloader convert");
  }
}

File::~File() {
  if (map_ && map_->is_marked()) marks.give_back();
  if (map_ && !is_foreign_) maps.give_back();
  if (descriptor_ >= 0) {
    ::close(descriptor_);
    descriptors.give_back();
  }
}

bool File::was_touched() const {
  struct stat status{};
  if (::stat(path_.c_str(), &status) != 0) return false;  // Nobody can write to it any more.
  const bool is_same_file = status.st_ino == inode_;
  if (is_foreign_ && !is_same_file) return false;  // It was replaced, and stays mapped as it was.
  const int64_t time = time_of_change(status, is_foreign_);
  const auto size = static_cast<uint64_t>(status.st_size);
  if (is_foreign_ ? time != touched_ || size != size_ : is_same_file && size < size_) lost_ = true;
  return touched_.exchange(time) != time;
}

void File::throw_if_lost() const {
  if (!is_lost()) return;
  throw DataError(name() + " was changed or replaced after the dataset was opened: it was cut short or written to, " +
                  "or can no longer be read. Open it again");
}

void File::announce(uint64_t offset, size_t size) const {
  if (map_) {
    madvise(const_cast<uint8_t*>(map()) + offset - offset % kPageBytes, size + offset % kPageBytes, MADV_WILLNEED);
  } else if (descriptor_ >= 0) {
    posix_fadvise(descriptor_, static_cast<off_t>(offset), static_cast<off_t>(size), POSIX_FADV_WILLNEED);
  }
}

void File::read(uint64_t offset, size_t size, uint8_t* target) const {
  if (size == 0) return;
  if (map_) {
    std::memcpy(target, map() + offset, size);
  } else if (descriptor_ >= 0) {
    read_fully(descriptor_, name(), offset, size, target);
  } else {
    read_fully(open_to_read(path_).get(), name(), offset, size, target);
  }
}

}  // namespace pyloader
