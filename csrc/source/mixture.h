#pragma once

#include <memory>
#include <vector>

#include "chunk/excerpt.h"
#include "source/source.h"

namespace pyloader {

// Several sources as one, with indices that count through them in turn.
class Mixture final : public Source {
 public:
  struct Part {
    std::shared_ptr<const Source> source;
    std::shared_ptr<const Projection> projection = {};  // To the mixture's layout. None is needed if it has that.
  };

  explicit Mixture(std::vector<Part> parts);

  uint64_t size() const override { return indices_.total(); }
  void locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
              Holds& holds) const override;
  void list_leaves(const Nodes& wanted, Leaves& leaves) const override;
  void list_needs(std::span<const uint64_t> indices, std::span<const uint64_t> variants,
                  std::vector<Need>& needs) const override;

 private:
  std::vector<Part> parts_;
  Boundaries indices_;
};

}  // namespace pyloader
