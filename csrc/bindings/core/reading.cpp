#include <pybind11/stl.h>

#include "bindings/core/bind.h"
#include "bindings/core/unpack.h"
#include "common/fork.h"
#include "pipeline/pipeline.h"

namespace pyloader {
namespace {

// A source, and what to make of its rows.
struct Reading {
  py::object source_owner;  // Keeps alive the Python memory that the source may point into.
  std::shared_ptr<const Source> source;
  std::shared_ptr<const CompiledSchema> schema;
  std::shared_ptr<const Plan> plan;
};

// From a `Field` of pyloader/schema/fields.py.
Field to_field(const CompiledSchema& schema, py::handle field) {
  const auto path = field.attr("path").cast<std::optional<std::vector<size_t>>>();
  Field result{field.attr("name").cast<std::string>(), field.attr("form").cast<Form>(),
               path ? schema.at(*path) : Layout{}, field.attr("on_host").cast<bool>()};
  if (const py::object cast = field.attr("cast"); !cast.is_none()) {
    const Layout& elements = result.layout.has_elements() ? result.layout : result.layout.children.at(0);
    result.conversion.dtype = to_dtype(cast);
    result.conversion.cast = find_cast(elements.dtype, result.conversion.dtype);
    if (!result.conversion.cast) throw std::invalid_argument("there is no such cast");
  }
  if (result.form == Form::kPadded) {
    result.conversion.padding = field.attr("padding").cast<std::string>();
    result.padding = {field.attr("multiple_of").cast<uint64_t>(), field.attr("pad_left").cast<bool>(),
                      field.attr("mask_on_host").cast<std::optional<bool>>()};
  }
  if (result.form == Form::kDecoded) result.decoder = field.attr("decoder").cast<std::shared_ptr<RowDecoder>>();
  return result;
}

Reading plan_reading(const py::object& source, std::shared_ptr<CompiledSchema> schema, const py::list& fields,
                     std::optional<uint64_t> max_skipped) {
  const py::object dtypes = py::module_::import("pyloader.schema.dtypes").attr("DTYPES");
  auto plan = std::make_shared<Plan>(
      Plan{{}, to_dtype(dtypes["int64"]), to_dtype(dtypes["bool"]), to_dtype(dtypes["uint8"]), max_skipped});
  for (py::handle field : fields) plan->fields.push_back(to_field(*schema, field));
  return {source, source.cast<std::shared_ptr<Source>>(), std::move(schema), std::move(plan)};
}

// Reads in the caller's thread.
class Reader {
 public:
  explicit Reader(Reading reading) : reading_(std::move(reading)), outlet_(*reading_.schema) {}

  py::list read(std::vector<uint64_t> indices, std::vector<uint64_t> variants) const {
    const size_t count = indices.size();
    variants.resize(count);
    Batch batch;
    {
      WithoutGil released;
      batch = Gatherer(*reading_.source, *reading_.plan, *outlet_.delivery)
                  .gather({std::move(indices), std::move(variants), count});
    }
    return unpack(batch, *reading_.plan, *reading_.schema, outlet_);
  }

 private:
  Reading reading_;
  NumpyOutlet outlet_;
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
  Loop(const Reading& reading, std::shared_ptr<Schedule> schedule, const py::capsule& capsule, size_t threads,
       size_t depth, uint64_t draw_key, size_t load_threads) {
    auto* outlet = static_cast<Outlet*>(PyCapsule_GetPointer(capsule.ptr(), Outlet::kCapsuleName));
    if (!outlet) throw py::error_already_set();
    Job job{reading.source, reading.plan, std::move(schedule), outlet->delivery, draw_key, load_threads};
    run_.reset(new Run{reading, std::move(*outlet), std::make_unique<Pipeline>(std::move(job), threads, depth)});
  }

  ~Loop() { close_quietly(*this); }

  py::list next() {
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
      const Parcel* const parcel = outcome ? outcome->batch.parcel.get() : nullptr;
      if (!parcel || !parcel->held_back()) waiting_.add(now_ns() - start);
    }
    if (!outcome) throw std::runtime_error("the loader was closed during this loop");
    const std::unique_ptr<Stage> stage = run->outlet.delivery->begin_stage("pyloader::hand_over");
    try {
      if (outcome->error) std::rethrow_exception(outcome->error);
      outcome->batch.parcel->receive();
    } catch (...) {
      if (run->outlet.translate(std::current_exception())) throw py::error_already_set();
      throw;
    }
    for (const auto& [index, reason] : outcome->batch.skipped) {
      skipped.append(py::make_tuple(index, checked(PyUnicode_DecodeFSDefault(reason.c_str()))));
    }
    py::list fields = unpack(outcome->batch, *run->reading.plan, *run->reading.schema, run->outlet);
    run->pipeline->recycle(std::move(outcome->batch));
    return fields;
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

  py::list skipped;  // The index of each row that gave way to a filler, and why. The caller empties it.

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
  PythonLookahead(std::shared_ptr<Source> source, std::shared_ptr<Schedule> schedule, size_t threads)
      : lookahead_(new Lookahead(std::move(source), std::move(schedule), threads)) {}
  ~PythonLookahead() { close_quietly(*this); }

  void advance() {
    if (lookahead_ && !fork_.inherited()) lookahead_->advance();
  }

  void close() {
    Lookahead* const lookahead = lookahead_.release();  // Leaked as a Loop's threads are.
    if (!lookahead || fork_.inherited()) return;
    stop_and_then(*lookahead, [lookahead] { delete lookahead; });
  }

 private:
  const ForkWitness fork_;
  std::unique_ptr<Lookahead> lookahead_;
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
      .value("mask", Form::kMask);
  py::class_<Reading>(module, "Reading").def(py::init(&plan_reading));
  py::class_<Reader>(module, "Reader").def(py::init<Reading>()).def("read", &Reader::read);
  py::class_<Loop>(module, "Loop")
      .def(py::init<const Reading&, std::shared_ptr<Schedule>, const py::capsule&, size_t, size_t, uint64_t, size_t>())
      .def("next", &Loop::next)
      .def("close", &Loop::close)
      .def_readonly("skipped", &Loop::skipped)
      .def_property_readonly("wait_seconds", &Loop::wait_seconds)
      .def_property_readonly("busy_seconds", &Loop::busy_seconds)
      .def_property_readonly("load_seconds", &Loop::load_seconds);
  py::class_<PythonLookahead>(module, "Lookahead")
      .def(py::init<std::shared_ptr<Source>, std::shared_ptr<Schedule>, size_t>(), py::keep_alive<1, 2>())
      .def("advance", &PythonLookahead::advance)
      .def("close", &PythonLookahead::close);
}

}  // namespace pyloader
