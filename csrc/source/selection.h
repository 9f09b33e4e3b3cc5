#pragma once

#include <memory>
#include <span>
#include <vector>

#include "source/source.h"

namespace pyloader {

// Some rows of a source that needs no loading, in a given order. Someone else keeps the list of them alive.
class Selection final : public Source {
 public:
  Selection(std::shared_ptr<const Source> source, std::span<const uint64_t> chosen)
      : source_(std::move(source)), chosen_(chosen) {}

  uint64_t size() const override { return chosen_.size(); }

  void locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
              Holds& holds) const override {
    std::vector<uint64_t> inner(indices.begin(), indices.end());
    for (uint64_t& index : inner) {
      if (index >= size()) throw std::out_of_range("sample index out of range");
      index = chosen_[index];
    }
    source_->locate(inner, variants, rows, holds);
  }

 private:
  std::shared_ptr<const Source> source_;
  std::span<const uint64_t> chosen_;
};

}  // namespace pyloader
