#pragma once

#include <array>
#include <memory>
#include <vector>

#include "chunk/bytes.h"

namespace pyloader {

// The files that a thread reads for one batch. Sources note them as they locate rows. Only a look after the reading
// can tell that no other program has changed one meanwhile.
class FilesRead {
 public:
  // All reading of a source's rows goes through this. If a file changes during `read`, that is run again, and the
  // source then throws DataError for the file's rows, or checks its blocks afresh.
  template <class Read>
  static void while_unchanged(Read read) {
    for (bool again = false;; again = true) {
      FilesRead files(again);
      try {
        read();
      } catch (...) {
        if (files.any_changed()) continue;  // The error may come from the change, and would not say so.
        throw;
      }
      if (!files.any_changed()) return;
    }
  }

  // This thread's, or null outside of while_unchanged().
  static FilesRead* current();

  // For bytes that outlive the batch.
  void note(const Bytes& bytes) {
    const Bytes*& recent = recent_[reinterpret_cast<uintptr_t>(&bytes) * 0x9e3779b97f4a7c15 >> (64 - kRecentBits)];
    if (recent == &bytes) return;
    add(bytes);
    recent = &bytes;
  }

  // For a copy in the cache on disk, which may be closed before the batch ends. Each use of it changes its times.
  void note_cached(const Bytes& bytes);

 private:
  static constexpr int kRecentBits = 7;

  explicit FilesRead(bool again);
  FilesRead(const FilesRead&) = delete;
  ~FilesRead();

  void add(const Bytes& bytes);
  bool any_changed() const;

  const bool again_;
  FilesRead* const outer_;
  std::vector<const Bytes*> lasting_;
  std::vector<std::shared_ptr<const Bytes>> cached_;
  std::array<const Bytes*, 1 << kRecentBits> recent_{};  // Keeps most repeats out of `lasting_`.
};

}  // namespace pyloader
