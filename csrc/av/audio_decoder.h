#pragma once

#include "common/av_library.h"
#include "gather/slicing.h"

namespace pyloader {

// Gives a file's sound at one rate, or the part of it that a Slicing keeps.
class AudioDecoder final : public RowDecoder {
 public:
  struct Options {
    const AvLibrary* library;
    Path column;
    AudioTrack::Form form;
    std::optional<Slicing> slicing;
    DType dtype;
  };

  explicit AudioDecoder(Options options);

  void decode(std::span<const Value> values, uint64_t key, const Allocate& allocate) const override;
  std::string subject() const override { return "file"; }
  bool seeks() const override { return true; }
  bool needs_measuring() const override { return !outputs[0].shape; }
  size_t measure(std::span<const Value> values, uint64_t key) const override;

 private:
  Options options_;
};

// Gives the length of a file's sound, as an int64 of microseconds.
class DurationDecoder final : public RowDecoder {
 public:
  DurationDecoder(const AvLibrary* library, Path column, DType dtype)
      : RowDecoder({std::move(column)}, {{dtype, Shape{}}}), library_(library) {}

  void decode(std::span<const Value> values, uint64_t key, const Allocate& allocate) const override;
  std::string subject() const override { return "file"; }
  bool seeks() const override { return true; }

 private:
  const AvLibrary* library_;
};

}  // namespace pyloader
