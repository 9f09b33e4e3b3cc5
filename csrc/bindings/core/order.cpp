#include <pybind11/stl.h>

#include <cstring>

#include "bindings/core/bind.h"
#include "bindings/core/numbers.h"
#include "order/best_fit.h"
#include "order/budget.h"
#include "order/fixed_batches.h"
#include "order/hash.h"
#include "order/mix.h"
#include "order/number_split.h"
#include "order/weighted.h"

namespace pyloader {
namespace {

using ByteArray = py::array_t<uint8_t, py::array::c_style>;

// Calls `change(key, value)` for each value. One key may stand for all.
template <class Change>
NumberArray with_keys(const NumberArray& keys, const NumberArray& values, Change change) {
  if (keys.size() != 1 && keys.size() != values.size()) throw std::invalid_argument("each value needs a key");
  return changed(values, [&, keys = entries_of(keys)](std::span<uint64_t> copy) {
    for (size_t i = 0; i < copy.size(); ++i) copy[i] = change(keys[keys.size() > 1 ? i : 0], copy[i]);
  });
}

// As docs/format.md specifies it.
uint64_t hash_bytes(std::span<const uint8_t> bytes) {
  uint64_t hash = bytes.size();
  for (size_t at = 0; at < bytes.size(); at += 8) {
    uint64_t word = 0;
    std::memcpy(&word, &bytes[at], std::min<size_t>(8, bytes.size() - at));
    hash = derive(hash, word);
  }
  return hash;
}

// With no `blocks`, it is for the windowed order.
Blocks to_blocks(const std::vector<uint64_t>& rows, std::vector<uint64_t> blocks, bool chained) {
  if (std::ranges::count(blocks, 0) || (!blocks.empty() && blocks.size() != rows.size())) {
    throw std::invalid_argument("each chunk needs a block at least");
  }
  return {Boundaries(rows), std::move(blocks), chained};
}

}  // namespace

void bind_order(py::module_& module) {
  using namespace py::literals;
  module.def("derive", &derive);
  module.def("derive_each",
             [](const NumberArray& keys, const NumberArray& labels) { return with_keys(keys, labels, derive); });
  module.def("hash_bytes", [](const ByteArray& data, const NumberArray& begins, const NumberArray& ends) {
    return with_keys(begins, ends, [all = std::span(data.data(), data.size())](uint64_t begin, uint64_t end) {
      if (begin > end || end > all.size()) throw std::out_of_range("an offset is out of range");
      return hash_bytes(all.subspan(begin, end - begin));
    });
  });
  module.def("parts_of_numbers", [](const std::vector<Cut>& cuts, const NumberArray& keys, const NumberArray& numbers) {
    return with_keys(keys, numbers, [&](uint64_t key, uint64_t number) { return part_of_number(cuts, key, number); });
  });

  py::class_<Recipe, std::shared_ptr<Recipe>>(module, "Recipe");
  module.def(
      "chunks_recipe",
      [](const std::vector<uint64_t>& items, uint64_t pack_length, const std::optional<NumberArray>& by_chunk) {
        return std::shared_ptr<Recipe>(new ChunksRecipe(items, pack_length, to_numbers(by_chunk)));
      },
      "items"_a, "pack_length"_a, "by_chunk"_a = py::none());
  module.def(
      "striped_recipe",
      [](const std::vector<uint64_t>& rows, std::vector<uint64_t> blocks, bool chained,
         const std::optional<NumberArray>& by_place) {
        return std::shared_ptr<Recipe>(
            new ChunksRecipe(to_blocks(rows, std::move(blocks), chained), to_numbers(by_place)));
      },
      "rows"_a, "blocks"_a, "chained"_a = false, "by_place"_a = py::none());
  module.def("stream_recipe", [](uint64_t size) { return std::shared_ptr<Recipe>(new StreamRecipe(size)); });
  module.def("weighted_recipe",
             [](const std::vector<uint64_t>& rows, std::vector<uint64_t> blocks, bool chained,
                const std::optional<NumberArray>& by_chunk, const std::optional<NumberArray>& weights,
                const std::optional<NumberArray>& groups, uint64_t length) -> std::shared_ptr<Recipe> {
               return std::make_shared<WeightedRecipe>(to_blocks(rows, std::move(blocks), chained),
                                                       to_numbers(by_chunk), to_numbers(weights), to_numbers(groups),
                                                       length);
             });
  using MixPart = std::tuple<std::shared_ptr<Recipe>, uint64_t, uint64_t, uint64_t, uint64_t>;
  py::class_<MixRecipe, Recipe, std::shared_ptr<MixRecipe>>(module, "MixRecipe")
      .def(py::init([](const std::vector<MixPart>& sources) {
        std::vector<MixRecipe::Part> parts;
        for (const auto& [recipe, quota, label, pass, position] : sources) {
          parts.push_back({recipe, quota, label, {pass, position}});
        }
        return std::make_shared<MixRecipe>(std::move(parts));
      }))
      .def("reached", &MixRecipe::reached);
  module.def("permute", [](uint64_t size, uint64_t key, const NumberArray& values) {
    return changed(values, [&](std::span<uint64_t> copy) {
      if (!copy.empty() && std::ranges::max(copy) >= size) throw std::out_of_range("a value is out of range");
      Permutation(size, key).apply(copy);
    });
  });
  module.def("best_fit", [](const NumberArray& sizes, uint64_t capacity) {
    return changed(sizes, [&](std::span<uint64_t> copy) { best_fit(copy, capacity); });
  });

  py::class_<BudgetPlan, std::shared_ptr<BudgetPlan>>(module, "BudgetPlan")
      .def(py::init([](const Recipe& recipe, const py::array_t<double, py::array::c_style>& sizes, bool shuffle,
                       uint64_t lanes, uint64_t seed, uint64_t epoch, double total, uint64_t max_rows, uint64_t window,
                       uint64_t batches, uint64_t group) {
             const std::span<const double> values(sizes.data(), sizes.size());
             const WithoutGil released;
             return std::make_shared<BudgetPlan>(recipe.order({shuffle, lanes, seed}, epoch), values,
                                                 Budget{total, max_rows, window, batches, group}, shuffle,
                                                 derive(seed, epoch), SignalCheck());
           }),
           "recipe"_a, "sizes"_a, py::kw_only(), "shuffle"_a, "lanes"_a, "seed"_a, "epoch"_a, "total"_a, "max_rows"_a,
           "window"_a, "batches"_a, "group"_a = 1)
      .def(py::init([](const Recipe& recipe, const py::array_t<uint32_t, py::array::c_style>& buckets, bool shuffle,
                       uint64_t lanes, uint64_t seed, uint64_t epoch, bool drop_short, uint64_t max_rows,
                       uint64_t window, uint64_t batches, uint64_t group) {
             const std::span<const uint32_t> values(buckets.data(), buckets.size());
             const WithoutGil released;
             return std::make_shared<BudgetPlan>(recipe.order({shuffle, lanes, seed}, epoch), values,
                                                 Budget{0, max_rows, window, batches, group}, drop_short,
                                                 derive(seed, epoch), SignalCheck());
           }),
           "recipe"_a, "buckets"_a, py::kw_only(), "shuffle"_a, "lanes"_a, "seed"_a, "epoch"_a, "drop_short"_a,
           "max_rows"_a, "window"_a, "batches"_a, "group"_a)
      .def_readonly_static("most_rows", &BudgetPlan::kMostRows)
      .def_property_readonly("batches", &BudgetPlan::kept_batches)
      .def("reach", &BudgetPlan::reach)
      .def("schedule",
           [](std::shared_ptr<BudgetPlan> plan, uint64_t start, uint64_t rank, uint64_t world_size,
              bool drop_last) -> std::shared_ptr<Schedule> {
             return std::make_shared<BudgetBatches>(std::move(plan), start, rank, world_size, drop_last);
           });

  py::class_<Schedule, std::shared_ptr<Schedule>>(module, "Schedule")
      .def(
          py::init([](const Recipe& recipe, bool shuffle, uint64_t lanes, uint64_t seed, uint64_t epoch, uint64_t start,
                      uint64_t batch_size, uint64_t rank, uint64_t world_size, bool drop_last, bool pad_last) {
            return std::shared_ptr<Schedule>(new FixedBatches(recipe.order({shuffle, lanes, seed}, epoch),
                                                              {batch_size, rank, world_size, drop_last, pad_last},
                                                              start, derive(seed, epoch)));
          }),
          "recipe"_a, py::kw_only(), "shuffle"_a = false, "lanes"_a = 0, "seed"_a = 0, "epoch"_a = 0, "start"_a = 0,
          "batch_size"_a = 1, "rank"_a = 0, "world_size"_a = 1, "drop_last"_a = false, "pad_last"_a = false)
      .def_property_readonly("steps", &Schedule::steps)
      .def("position_after", &Schedule::position_after)
      .def("deal",
           [](const Schedule& schedule, uint64_t step) {
             BatchIndices batch;
             schedule.deal(step, batch);
             return std::tuple(std::move(batch.indices), std::move(batch.variants), batch.real);
           })
      .def("deal_keyed",
           [](const Schedule& schedule, uint64_t step) {
             BatchIndices batch;
             schedule.deal(step, batch, true);
             return std::tuple(std::move(batch.indices), std::move(batch.variants), batch.real, std::move(batch.keys));
           })
      .def("rows",
           [](const Schedule& schedule, uint64_t step) {
             BatchIndices batch;
             schedule.deal(step, batch);
             return NumberArray(batch.indices.size(), batch.indices.data());
           })
      .def("indices", [](const Schedule& schedule, uint64_t first_step, uint64_t steps) {
        BatchIndices batch;
        py::list batches;
        for (uint64_t step = first_step; step < std::min(first_step + steps, schedule.steps()); ++step) {
          schedule.deal(step, batch);
          batches.append(py::cast(batch.indices));
        }
        return batches;
      });
}

}  // namespace pyloader
