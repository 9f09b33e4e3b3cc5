#pragma once

#include "chunk/seekable.h"
#include "common/av_library.h"
#include "common/cancellation.h"

namespace pyloader {

// A value as FFmpeg reads it. Decoding may take long, so each read looks whether the batch is still wanted.
class SeekableFile final : public MediaFile {
 public:
  explicit SeekableFile(const Seekable& value) : value_(value) {}

  uint64_t size() const override { return value_.size(); }
  void read(uint64_t offset, size_t size, uint8_t* target) const override {
    if (const std::atomic<bool>* const cancelled = Cancellation::flag(); cancelled && *cancelled) throw Cancelled();
    value_.copy(offset, size, target);
  }
  uint64_t fingerprint() const override { return value_.fingerprint(); }

 private:
  const Seekable& value_;
};

}  // namespace pyloader
