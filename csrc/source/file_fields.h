#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "source/source.h"

namespace pyloader {

// Makes a path of a row's values. If one of them is a list, it makes a path for each item.
// A float, such as a time in seconds, is written as a whole number of millionths.
struct PathTemplate {
  struct Part {
    std::string before;
    std::vector<size_t> column;  // Child numbers from the stored root, down to text, bytes, numbers or a list.
    size_t digits = 0;           // An integer gets leading zeros up to this many.
  };

  std::string field;
  std::vector<Part> parts;
  std::string end;
  std::shared_ptr<const Links> links;  // What reads the files. Without it, the field holds the paths themselves.
  bool normalizes = false;             // Whether to give each path one spelling, with no credentials in it.
};

// Another source's rows, with further fields for the files that they name. Those hold links, which are followed only
// if the field is read. Numbers and arrays cannot be links, so their files are read when their row is located.
class FileFields final : public Source {
 public:
  using Field = std::variant<size_t, PathTemplate>;  // The number of a stored field, or how a new one is made.

  // Both layouts are structs, and `fields` has an entry for each child of `layout`.
  FileFields(std::shared_ptr<const Source> source, Layout stored, Layout layout, std::vector<Field> fields)
      : source_(std::move(source)),
        stored_(std::move(stored)),
        layout_(std::move(layout)),
        fields_(std::move(fields)) {}

  uint64_t size() const override { return source_->size(); }
  void locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
              Holds& holds) const override;
  void list_leaves(const Nodes& wanted, Leaves& leaves) const override;
  void list_needs(std::span<const uint64_t> indices, std::span<const uint64_t> variants,
                  std::vector<Need>& needs) const override {
    source_->list_needs(indices, variants, needs);
  }

 private:
  // The rows are of one chunk.
  std::shared_ptr<const Chunk> extended(std::span<const Row> rows, const Holds& holds) const;

  std::shared_ptr<const Source> source_;
  Layout stored_, layout_;
  std::vector<Field> fields_;
};

}  // namespace pyloader
