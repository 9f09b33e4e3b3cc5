// The sources that are made of others: views, mixtures, packers, and fields from files or from groups of rows.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <array>

#include "bindings/core/bind.h"
#include "bindings/core/numbers.h"
#include "bindings/core/unpack.h"
#include "chunk/files_read.h"
#include "source/file_fields.h"
#include "source/grouped_fields.h"
#include "source/mixture.h"
#include "source/packer.h"
#include "source/selection.h"

namespace pyloader {
namespace {

std::shared_ptr<Source> mixture(
    const std::vector<std::pair<std::shared_ptr<Source>, std::shared_ptr<Projection>>>& sources) {
  std::vector<Mixture::Part> parts;
  for (const auto& [source, projection] : sources) parts.push_back({source, projection});
  return std::make_shared<Mixture>(std::move(parts));
}

PathTemplate path_template(std::string field,
                           const std::vector<std::tuple<std::string, std::vector<size_t>, size_t>>& records,
                           std::string end, std::shared_ptr<Links> links, bool normalizes) {
  PathTemplate paths{std::move(field), {}, std::move(end), std::move(links), normalizes};
  for (const auto& [before, column, digits] : records) paths.parts.push_back({before, column, digits});
  return paths;
}

std::shared_ptr<Source> file_fields(std::shared_ptr<Source> source, const CompiledSchema& stored,
                                    const CompiledSchema& schema, std::vector<FileFields::Field> fields) {
  return std::make_shared<FileFields>(std::move(source), stored.layout, schema.layout, std::move(fields));
}

// For each field: its path, its separator and its pad.
Packing to_packing(const CompiledSchema& stored,
                   const std::vector<std::tuple<std::vector<size_t>, std::string, std::string>>& records,
                   const CompiledSchema& row, uint64_t longest) {
  std::vector<Packing::Field> fields;
  for (const auto& [path, separator, pad] : records) fields.push_back({stored.layout.at(path), separator, pad});
  return {std::move(fields), row.layout, longest};
}

std::shared_ptr<Source> packer(const std::shared_ptr<Source>& source, const Packing& packing,
                               const std::vector<uint64_t>& tokens, const std::optional<NumberArray>& starts) {
  return std::make_shared<Packer>(source, packing, tokens, to_numbers(starts));
}

std::shared_ptr<Source> whole_packer(const std::shared_ptr<Source>& source, const Packing& packing,
                                     const NumberArray& documents, const NumberArray& starts, bool truncates) {
  return std::make_shared<WholePacker>(source, packing, to_numbers(documents), to_numbers(starts), truncates);
}

// A field's name and kind, the paths of its column and of itself, and the number of its groups.
using GroupedRecord =
    std::tuple<std::string, GroupedFields::Field::Kind, std::vector<size_t>, std::vector<size_t>, size_t>;
// A source, and its schema.
using Typed = std::pair<std::shared_ptr<Source>, const CompiledSchema*>;

std::shared_ptr<Source> grouped_fields(const Typed& own, const Typed& members,
                                       const std::vector<std::shared_ptr<Groups>>& groups,
                                       const std::vector<GroupedRecord>& records, const CompiledSchema& schema) {
  std::vector<GroupedFields::Field> fields;
  for (const auto& [name, kind, from, to, number] : records) {
    const Typed& source = kind == GroupedFields::Field::Kind::kOwn ? own : members;
    fields.push_back({name, kind, source.second->layout.at(from), schema.layout.at(to), number});
  }
  return std::make_shared<GroupedFields>(own.first, members.first,
                                         std::vector<std::shared_ptr<const Groups>>(groups.begin(), groups.end()),
                                         std::move(fields), schema.layout);
}

// Copies of some rows, as the columns that a Builder finishes.
py::list take(const Source& source, const Projection& projection, const NumberArray& chosen) {
  const std::span<const uint64_t> indices = entries_of(chosen);
  std::vector<ColumnBuilder::Buffers> columns;
  {
    WithoutGil released;
    FilesRead::while_unchanged([&] {
      ColumnBuilder builder(projection.to);
      Holds holds;
      std::vector<Row> rows(indices.size());
      source.locate(indices, std::vector<uint64_t>(indices.size()), rows.data(), holds);
      copy_rows(rows, projection.from, projection.to, builder);
      columns = std::move(builder).take();
    });
  }
  return pyloader::to_python(std::move(columns));
}

}  // namespace

void bind_sources(py::module_& module) {
  py::class_<Source, std::shared_ptr<Source>>(module, "Source");
  py::class_<PathTemplate>(module, "PathTemplate").def(py::init(&path_template));
  module.def("file_fields", &file_fields, py::keep_alive<0, 1>());
  py::class_<Choice, std::shared_ptr<Choice>>(module, "Choice")
      .def_property_readonly("size", &Choice::size)
      .def("apply", [](const Choice& choice, const NumberArray& indices) {
        return changed(indices, [&](std::span<uint64_t> copy) { choice.apply(copy); });
      });
  module.def("choose_listed", [](const NumberArray& rows) { return choose_listed(to_numbers(rows)); });
  module.def("choose_range", &choose_range);
  module.def("choose_runs", [](const NumberArray& firsts, const NumberArray& counts, uint64_t step) {
    return choose_runs(to_numbers(firsts), to_numbers(counts), step);
  });
  module.def("choose_marked", [](const NumberArray& words) { return choose_marked(to_numbers(words)); });
  module.def("choose_part", [](const std::vector<Cut>& cuts, uint64_t key, size_t part, uint64_t rows) {
    return choose_part(NumberPart(cuts, key, part), rows);
  });
  module.def("choose_shares", [](const std::vector<std::array<uint64_t, 3>>& records, uint64_t key) {
    std::vector<Share> shares;
    for (const auto& [rows, skipped, taken] : records) shares.push_back({rows, skipped, taken});
    return choose_shares(shares, key);
  });
  module.def(
      "selection",
      [](std::shared_ptr<Source> source, std::shared_ptr<Choice> choice) -> std::shared_ptr<Source> {
        return std::make_shared<Selection>(std::move(source), std::move(choice));
      },
      py::keep_alive<0, 1>());
  py::class_<Projection, std::shared_ptr<Projection>>(module, "Projection")
      .def(py::init([](const CompiledSchema& wanted, const CompiledSchema& stored, std::vector<size_t> numbers) {
        return Projection(wanted.layout, stored.layout, std::move(numbers));
      }));
  module.def("take", &take);
  module.def("mixture", &mixture, py::keep_alive<0, 1>());
  module.def("gap", [](uint64_t size) { return std::shared_ptr<Source>(new Gap(size)); });
  py::class_<Groups, std::shared_ptr<Groups>>(module, "Groups");
  module.def("windows", [](const NumberArray& starts, const std::vector<int64_t>& offsets) {
    return std::shared_ptr<Groups>(new Windows(to_numbers(starts), offsets));
  });
  module.def("listed_groups", [](const NumberArray& rows, const NumberArray& starts) {
    return std::shared_ptr<Groups>(new ListedGroups(to_numbers(rows), to_numbers(starts)));
  });
  py::enum_<GroupedFields::Field::Kind>(module, "Grouping")
      .value("own", GroupedFields::Field::Kind::kOwn)
      .value("stacked", GroupedFields::Field::Kind::kStacked)
      .value("listed", GroupedFields::Field::Kind::kListed)
      .value("joined", GroupedFields::Field::Kind::kJoined)
      .value("padding", GroupedFields::Field::Kind::kPadding);
  module.def("grouped_fields", &grouped_fields, py::keep_alive<0, 1>(), py::keep_alive<0, 2>());
  py::class_<Packing>(module, "Packing").def(py::init(&to_packing));
  module.def("packer", &packer, py::keep_alive<0, 1>());
  module.def("whole_packer", &whole_packer, py::keep_alive<0, 1>());
}

}  // namespace pyloader
