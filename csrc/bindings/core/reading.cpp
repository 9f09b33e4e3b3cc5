#include <pybind11/stl.h>

#include "bindings/core/bind.h"
#include "bindings/core/unpack.h"
#include "common/fork.h"
#include "gather/fillers.h"
#include "pipeline/pipeline.h"

namespace pyloader {
namespace {

constexpr const char* kClosedLoop = "the loader was closed during this loop";

// A plan, and the schema that its fields are of.
struct CompiledPlan {
  std::shared_ptr<const CompiledSchema> schema;
  std::shared_ptr<Plan> plan;
};

// A source, and what to make of its rows.
struct Reading : CompiledPlan {
  Reading(const py::object& owner, const CompiledPlan& compiled)
      : CompiledPlan(compiled), source_owner(owner), source(owner.cast<std::shared_ptr<Source>>()) {}

  py::object source_owner;  // Keeps alive the Python memory that the source may point into.
  std::shared_ptr<const Source> source;
};

// From a `Cleaning` of pyloader/schema/fields.py.
std::shared_ptr<Cleaning> to_cleaning(py::handle spec) {
  auto cleaning = std::make_shared<Cleaning>(Cleaning{to_dtype(py::object(spec.attr("dtype")))});
  if (const py::object positions = spec.attr("positions"); !positions.is_none()) {
    cleaning->lookup.emplace(positions.cast<std::vector<std::pair<std::string, int64_t>>>(),
                             spec.attr("unknown").cast<std::optional<int64_t>>());
  }
  cleaning->unit_nanos = spec.attr("unit_nanos").cast<uint64_t>();
  cleaning->rounds = spec.attr("rounds").cast<bool>();
  if (const py::object from = spec.attr("cast_from"); !from.is_none()) {
    cleaning->cast = find_cast(to_dtype(from), cleaning->dtype);
  }
  cleaning->fill = spec.attr("fill").cast<std::optional<std::string>>();
  return cleaning;
}

// From a `Field` of pyloader/schema/fields.py.
Field to_field(const CompiledSchema& schema, py::handle field) {
  const auto path = field.attr("path").cast<std::optional<std::vector<size_t>>>();
  Field result{field.attr("name").cast<std::string>(), field.attr("form").cast<Form>(),
               path ? schema.layout.at(*path) : Layout{}, field.attr("on_host").cast<bool>()};
  if (const py::object cast = field.attr("cast"); !cast.is_none()) {
    const Layout* elements = &result.layout;
    while (!elements->has_elements()) elements = &elements->children.at(elements->children.size() - 1);
    result.conversion.dtype = to_dtype(cast);
    result.conversion.cast = find_cast(elements->dtype, result.conversion.dtype);
    if (!result.conversion.cast) throw std::invalid_argument("there is no such cast");
  }
  if (const py::object spec = field.attr("padding"); !spec.is_none()) {
    result.conversion.padding = spec.attr("element").cast<std::string>();
    result.padding = {{},
                      spec.attr("multiple_of").cast<int64_t>(),
                      spec.attr("left").cast<bool>(),
                      spec.attr("sizes_on_host").cast<std::optional<bool>>()};
    for (const auto& [number, length] : spec.attr("dimensions").cast<std::vector<std::pair<int64_t, int64_t>>>()) {
      result.padding.dimensions.push_back({number, length});
    }
  }
  result.mask_on_host = field.attr("mask_on_host").cast<std::optional<bool>>();
  if (const py::object spec = field.attr("cleaning"); !spec.is_none()) result.cleaning = to_cleaning(spec);
  if (const py::object decoder = field.attr("decoder"); !decoder.is_none()) {
    result.decoder = decoder.cast<std::shared_ptr<RowDecoder>>();
  }
  result.slicing = field.attr("slicing").cast<std::optional<Slicing>>();
  result.sources = Boundaries(field.attr("sources").cast<std::vector<uint64_t>>());
  if (const py::object spec = field.attr("entries"); !spec.is_none()) {
    Layout* node = &result.layout;
    for (const size_t child : spec.attr("path").cast<std::vector<size_t>>()) node = &node->children.at(child);
    result.entries = {*node, spec.attr("share_draws").cast<bool>()};
    if (node->has_elements()) {  // The decoder sees each entry as a row.
      node->shape.erase(node->shape.begin());
      node->number(node->column);
    }
  }
  return result;
}

// Why `finish` cannot decode a file, or "".
std::string fault_of(py::handle finish, std::span<const uint8_t> file) {
  if (finish.is_none()) return "";
  WithGil held;
  try {
    call_back(finish.ptr(), py::make_tuple(py::bytes(reinterpret_cast<const char*>(file.data()), file.size())));
    return "";
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return "it cannot be decoded: " + py::str(error.value()).cast<std::string>();
  }
}

CompiledPlan new_plan(py::handle root, std::optional<uint64_t> max_skipped) {
  const auto schema = std::make_shared<CompiledSchema>(root);
  const auto plan = std::make_shared<Plan>(Plan{named_dtype("int64"), named_dtype("bool"), max_skipped});
  if (max_skipped) {  // A Reading keeps the schema for as long as the plan is in use.
    plan->fault_of = [&hooks = *schema](const Layout& node, std::span<const uint8_t> file) {
      return fault_of(hooks[node].finish, file);
    };
  }
  return {schema, plan};
}

// Returns the number of the field's first output.
size_t add_field(CompiledPlan& compiled, py::handle field) {
  const size_t first = compiled.plan->outputs.size();
  compiled.plan->add(to_field(*compiled.schema, field));
  return first;
}

std::vector<size_t> outputs_on_host(const CompiledPlan& compiled) {
  std::vector<size_t> numbers;
  for (size_t i = 0; i < compiled.plan->outputs.size(); ++i) {
    if (compiled.plan->outputs[i].on_host) numbers.push_back(i);
  }
  return numbers;
}

Outlet take_outlet(const py::capsule& capsule) {
  auto* outlet = static_cast<Outlet*>(PyCapsule_GetPointer(capsule.ptr(), Outlet::kCapsuleName));
  if (!outlet) throw py::error_already_set();
  return std::move(*outlet);
}

// Only from inside a handler.
[[noreturn]] void rethrow_through(const Outlet& outlet) {
  if (outlet.translate(std::current_exception())) throw py::error_already_set();
  throw;
}

// The index of each row that gave way to a filler, and why.
py::list list_skipped(const std::vector<std::pair<uint64_t, std::string>>& skipped) {
  py::list rows;
  for (const auto& [index, reason] : skipped) {
    rows.append(py::make_tuple(index, checked(PyUnicode_DecodeFSDefault(reason.c_str()))));
  }
  return rows;
}

// The plan's outputs, and the skipped rows.
py::tuple to_python(Batch& batch, const Reading& reading, const Outlet& outlet) {
  return py::make_tuple(unpack(batch, *reading.plan, *reading.schema, outlet), list_skipped(batch.skipped));
}

// Makes batches for the host, on the thread that asks. Any number may ask at once. With no outlet, arrays are numpy's.
class Reader {
 public:
  Reader(const py::object& source, const CompiledPlan& plan, const std::optional<py::capsule>& outlet)
      : reading_(source, plan), outlet_(outlet ? take_outlet(*outlet) : NumpyOutlet(*reading_.schema)) {}

  // The keys may be empty if the plan has no random step. A read `in_loop` can be cancelled, and does not try again a
  // chunk that has failed in that loop. With a `turn` in a queue, it waits for room there. `notes` gets each row's.
  py::tuple read(std::vector<uint64_t> indices, std::vector<uint64_t> variants, size_t real, std::vector<uint64_t> keys,
                 bool in_loop, RowSharing* turn, std::optional<py::list> notes) const {
    variants.resize(indices.size());
    keys.resize(reading_.plan->draws ? indices.size() : 0);
    const BatchIndices batch_rows{std::move(indices), std::move(variants), real, std::move(keys)};
    Batch batch;
    std::vector<PatchNotes> noted;
    try {
      WithoutGil released;
      RowSharing alone;
      RowSharing& sharing = turn ? *turn : alone;
      Gatherer gatherer(*reading_.source, *reading_.plan, *outlet_.delivery, sharing, in_loop ? &cancelled_ : nullptr);
      batch = gatherer.gather(batch_rows);
      if (notes) noted.assign(gatherer.notes().begin(), gatherer.notes().end());
      batch.batch_buffers->send();
      batch.batch_buffers->receive();
    } catch (const Cancelled&) {
      throw std::runtime_error(kClosedLoop);
    } catch (...) {
      rethrow_through(outlet_);
    }
    for (PatchNotes& of_row : noted) notes->append(std::move(of_row));
    return to_python(batch, reading_, outlet_);
  }

  // Batches that are being read end early, with an error.
  void cancel() { cancelled_ = true; }

 private:
  Reading reading_;
  Outlet outlet_;
  std::atomic<bool> cancelled_{false};
};

template <class Closable>
void close_quietly(Closable& running) {
  try {
    running.close();
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("closing a pyloader loop");
  }
}

// Stops some threads, and calls `ended` with the GIL once they have left.
//
// The garbage collector may close a forgotten loop from inside a callback, on one of those very threads or on one that
// they wait for. Another thread then does the waiting.
template <class Threads, class Ended>
void stop_and_then(Threads& threads, Ended ended) {
  threads.stop();
  if (callback_depth == 0) {
    wait_until([&](std::chrono::milliseconds timeout) { return threads.join(timeout); });
    return ended();
  }
  std::thread([&threads, ended] {
    while (!threads.join(std::chrono::seconds(1))) {
    }
    WithGil held;
    ended();
  }).detach();
}

// One pass of the pipeline over a schedule.
class Loop {
 public:
  Loop(const py::object& source, const CompiledPlan& plan, std::shared_ptr<Schedule> schedule,
       const py::capsule& capsule, size_t threads, size_t depth, const ReadAhead& read_ahead) {
    Reading reading(source, plan);
    Outlet outlet = take_outlet(capsule);
    Job job{reading.source, reading.plan, std::move(schedule), outlet.delivery, read_ahead};
    run_.reset(new Run{reading, std::move(outlet), std::make_unique<Pipeline>(std::move(job), threads, depth)});
  }

  ~Loop() { close_quietly(*this); }

  py::tuple take() {
    if (fork_.inherited()) throw std::runtime_error(kForkedLoop);
    const std::shared_ptr<Run> run = run_;  // Another thread may close the loop while this one waits.
    std::optional<Outcome> outcome;
    if (run && !(outcome = run->pipeline->try_take())) {
      const int64_t start = now_ns();
      const std::unique_ptr<Stage> stage = run->outlet.delivery->begin_stage("pyloader::wait");
      wait_until([&](std::chrono::milliseconds timeout) {
        while (run->pipeline->wait(timeout)) {
          if ((outcome = run->pipeline->try_take()) || run->pipeline->stopped()) return true;
        }
        return false;
      });
      const BatchBuffers* const batch_buffers = outcome ? outcome->batch.batch_buffers.get() : nullptr;
      if (!batch_buffers || !batch_buffers->held_back()) waiting_.add(now_ns() - start);
    }
    if (!outcome) throw std::runtime_error(kClosedLoop);
    const std::unique_ptr<Stage> stage = run->outlet.delivery->begin_stage("pyloader::hand_over");
    try {
      if (outcome->error) std::rethrow_exception(outcome->error);
      outcome->batch.batch_buffers->receive();
    } catch (...) {
      rethrow_through(run->outlet);
    }
    py::tuple made = to_python(outcome->batch, run->reading, run->outlet);
    run->pipeline->recycle(std::move(outcome->batch));
    return made;
  }

  void close() {
    if (!run_) return;
    // Whatever threads may still use is leaked: after a fork, and when Ctrl-C ends the wait for a worker stuck in I/O.
    auto* run = new std::shared_ptr<Run>(std::move(run_));
    if (fork_.inherited()) return;
    Pipeline& pipeline = *(*run)->pipeline;
    busy_seconds_ = pipeline.busy_seconds();
    load_seconds_ = pipeline.load_seconds();
    stop_and_then(pipeline, [run] { delete run; });
  }

  double wait_seconds() const { return waiting_.seconds(); }
  double busy_seconds() const { return run_ ? run_->pipeline->busy_seconds() : busy_seconds_; }
  double load_seconds() const { return run_ ? run_->pipeline->load_seconds() : load_seconds_; }

 private:
  struct Run {
    Reading reading;
    Outlet outlet;
    std::unique_ptr<Pipeline> pipeline;

    ~Run() {
      WithoutGil released;  // Python has seen none of the tensors that it drops.
      pipeline.reset();
      outlet.delivery.reset();
    }
  };

  const ForkWitness fork_;
  std::shared_ptr<Run> run_;
  TimeTotal waiting_;
  double busy_seconds_ = 0, load_seconds_ = 0;
};

// Loads ahead for a loop whose batches Python makes.
class PythonLookahead {
 public:
  PythonLookahead(std::shared_ptr<Source> source, std::shared_ptr<Schedule> schedule, const ReadAhead& options)
      : lookahead_(std::make_shared<Lookahead>(std::move(source), std::move(schedule), options)) {}
  ~PythonLookahead() { close_quietly(*this); }

  void advance() {
    if (lookahead_ && !fork_.inherited()) lookahead_->advance();
  }

  void wait_for(uint64_t step) {
    const std::shared_ptr<Lookahead> lookahead = fork_.inherited() ? nullptr : lookahead_;
    if (!lookahead || lookahead->wait_for(step, {})) return;
    wait_until([&](std::chrono::milliseconds timeout) { return lookahead->wait_for(step, timeout); });
  }

  void close() {
    if (!lookahead_) return;
    auto* lookahead = new std::shared_ptr<Lookahead>(std::move(lookahead_));  // Leaked as a Loop's threads are.
    if (!fork_.inherited()) stop_and_then(**lookahead, [lookahead] { delete lookahead; });
  }

 private:
  const ForkWitness fork_;
  std::shared_ptr<Lookahead> lookahead_;
};

}  // namespace

void bind_reading(py::module_& module) {
  py::enum_<Form>(module, "Form")
      .value("dense", Form::kDense)
      .value("ragged", Form::kRagged)
      .value("padded", Form::kPadded)
      .value("decoded", Form::kDecoded)
      .value("objects", Form::kObjects)
      .value("indices", Form::kIndex)
      .value("sources", Form::kSource)
      .value("offsets", Form::kOffsets)
      .value("keys", Form::kKeys)
      .value("mask", Form::kMask);
  py::enum_<Slicing::Keep>(module, "Keep")
      .value("random", Slicing::Keep::kRandom)
      .value("first", Slicing::Keep::kFirst)
      .value("last", Slicing::Keep::kLast);
  py::class_<PatchNotes>(module, "PatchNotes").def(py::init());
  py::class_<Slicing>(module, "Slicing")
      .def(py::init<Slicing::Keep, std::vector<int64_t>, uint64_t, std::string>())
      .def("of_array", [](const Slicing& slicing, const std::vector<int64_t>& shape, uint64_t key, PatchNotes* notes) {
        std::vector<py::slice> box;
        for (const auto& [begin, count] : slicing.of_array(shape, key, notes))
          box.emplace_back(begin, begin + count, 1);
        return box;
      });
  module.def("slice_decoder",
             [](std::vector<RowDecoder::Path> columns, bool is_npy, py::handle stored, RowDecoder::Shape shape,
                Slicing slicing, py::handle made, std::optional<RowDecoder::Shape> made_shape,
                bool casts) -> std::shared_ptr<RowDecoder> {
               return std::make_shared<SliceDecoder>(SliceDecoder::Options{
                   columns, is_npy, to_dtype(stored), shape, slicing, {to_dtype(made), made_shape}, casts});
             });
  py::class_<CompiledPlan>(module, "Plan")
      .def(py::init(&new_plan))
      .def("add", &add_field)
      .def_property_readonly("on_host", &outputs_on_host);
  py::class_<Reader>(module, "Reader")
      .def(py::init<const py::object&, const CompiledPlan&, const std::optional<py::capsule>&>())
      .def("read", &Reader::read, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg("turn") = nullptr,
           py::arg("notes") = py::none())
      .def("cancel", &Reader::cancel);
  py::class_<Fillers>(module, "Fillers")
      .def(py::init(
          [](std::vector<uint64_t> indices, std::vector<uint64_t> variants, size_t real, uint64_t size, uint64_t most) {
            variants.resize(indices.size());
            return Fillers({std::move(indices), std::move(variants), real}, size, most);
          }))
      .def("replace", &Fillers::replace)
      .def("row",
           [](const Fillers& self, size_t row) {
             return std::pair(self.batch_rows.indices.at(row), self.batch_rows.variants.at(row));
           })
      .def_readonly("mask", &Fillers::mask)
      .def_property_readonly("skipped", [](const Fillers& self) { return list_skipped(self.skipped); });
  py::class_<ReadAhead>(module, "ReadAhead")
      .def(py::init([](const std::variant<const CompiledPlan*, const CompiledSchema*>& read, size_t chunk_threads,
                       size_t block_threads, uint64_t bytes, uint64_t run, bool in_place, bool all_at_once) {
        const Nodes nodes = read.index() ? Nodes{std::get<1>(read)->layout} : std::get<0>(read)->plan->inputs();
        return ReadAhead{chunk_threads, block_threads, nodes, bytes, std::max<uint64_t>(run, 1), in_place, all_at_once};
      }));
  py::class_<Loop>(module, "Loop")
      .def(py::init<const py::object&, const CompiledPlan&, std::shared_ptr<Schedule>, const py::capsule&, size_t,
                    size_t, const ReadAhead&>())
      .def("take", &Loop::take)
      .def("close", &Loop::close)
      .def_property_readonly("wait_seconds", &Loop::wait_seconds)
      .def_property_readonly("busy_seconds", &Loop::busy_seconds)
      .def_property_readonly("load_seconds", &Loop::load_seconds);
  py::class_<PythonLookahead>(module, "Lookahead")
      .def(py::init<std::shared_ptr<Source>, std::shared_ptr<Schedule>, const ReadAhead&>(), py::keep_alive<1, 2>())
      .def("wait_for", &PythonLookahead::wait_for)
      .def("advance", &PythonLookahead::advance)
      .def("close", &PythonLookahead::close);
}

}  // namespace pyloader
