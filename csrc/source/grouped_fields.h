#pragma once

#include <memory>
#include <vector>

#include "source/groups.h"
#include "source/source.h"

namespace pyloader {

// One source's rows, with further fields that each gather a column from a group of rows: a window around the row, or
// the examples of a packed row.
class GroupedFields final : public Source {
 public:
  struct Field {
    enum class Kind {
      kOwn,
      kStacked,  // An array with an entry for each row of the group.
      kListed,   // The same as a list. If its items cannot be null, nulls are left out.
      kJoined,   // The rows' own lists, end to end.
      kPadding,  // An array that is true for the rows that only stand in.
    };

    std::string name;
    Kind kind;
    Layout from, to;
    size_t groups = 0;  // Its number among them.
  };

  // `members` has the rows of the groups. `fields` covers all of `layout` but the structs and tuples above them.
  GroupedFields(std::shared_ptr<const Source> own, std::shared_ptr<const Source> members,
                std::vector<std::shared_ptr<const Groups>> groups, std::vector<Field> fields, Layout layout)
      : own_(std::move(own)),
        members_(std::move(members)),
        groups_(std::move(groups)),
        fields_(std::move(fields)),
        layout_(std::move(layout)) {}

  uint64_t size() const override { return own_->size(); }
  void locate(std::span<const uint64_t> indices, std::span<const uint64_t> variants, Row* rows,
              Holds& holds) const override;
  void list_leaves(const Nodes& wanted, Leaves& leaves) const override;
  void list_needs(std::span<const uint64_t> indices, std::span<const uint64_t> variants,
                  std::vector<Need>& needs) const override;

 private:
  struct Located;

  // A chunk of these rows of the batch. Null if several need different rules for their links or their EXIF.
  std::shared_ptr<const Chunk> build(const Located& located, size_t first, size_t end) const;

  std::shared_ptr<const Source> own_, members_;
  std::vector<std::shared_ptr<const Groups>> groups_;
  std::vector<Field> fields_;
  Layout layout_;
};

}  // namespace pyloader
