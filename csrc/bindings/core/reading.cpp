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

// Name, form, path of child numbers (None for a field that is not stored), dtype of such a field, and on_host.
using FieldRecord = std::tuple<std::string, Form, std::optional<std::vector<size_t>>, py::object, bool>;

Reading plan_reading(const py::object& source, std::shared_ptr<CompiledSchema> schema,
                     const std::vector<FieldRecord>& fields, py::handle offset_dtype) {
  auto plan = std::make_shared<Plan>();
  plan->offset_dtype = to_dtype(offset_dtype);
  for (const auto& [name, form, path, dtype, on_host] : fields) {
    plan->fields.push_back({name, form, path ? schema->at(*path) : Layout{}, on_host});
    if (!path) plan->fields.back().layout.dtype = to_dtype(dtype);
  }
  return {source, source.cast<std::shared_ptr<Source>>(), std::move(schema), std::move(plan)};
}

// Reads in the caller's thread.
class Reader {
 public:
  explicit Reader(Reading reading) : reading_(std::move(reading)), outlet_(*reading_.schema) {}

  py::list read(std::vector<uint64_t> indices) const {
    const size_t count = indices.size();
    Batch batch;
    {
      WithoutGil released;
      batch = Gatherer(*reading_.source, *reading_.plan, *outlet_.delivery).gather({std::move(indices), count});
    }
    return unpack(batch, *reading_.plan, *reading_.schema, outlet_);
  }

 private:
  Reading reading_;
  NumpyOutlet outlet_;
};

// One pass of the pipeline over a schedule.
class Loop {
 public:
  Loop(const Reading& reading, std::shared_ptr<Schedule> schedule, const py::capsule& capsule, size_t threads,
       size_t depth) {
    auto* outlet = static_cast<Outlet*>(PyCapsule_GetPointer(capsule.ptr(), Outlet::kCapsuleName));
    if (!outlet) throw py::error_already_set();
    Job job{reading.source, reading.plan, std::move(schedule), outlet->delivery};
    run_.reset(new Run{reading, std::move(*outlet), std::make_unique<Pipeline>(std::move(job), threads, depth)});
  }

  ~Loop() {
    try {
      close();
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("closing a pyloader loop");
    }
  }

  py::list next() {
    if (fork_.inherited()) throw std::runtime_error(kForkedLoop);
    const std::shared_ptr<Run> run = run_;  // Another thread may close the loop while this one waits.
    std::optional<Outcome> outcome;
    if (run && !(outcome = run->pipeline->try_take())) {
      Timed timed(waiting_);
      wait_until([&](std::chrono::milliseconds timeout) {
        while (run->pipeline->wait(timeout)) {
          if ((outcome = run->pipeline->try_take()) || run->pipeline->stopped()) return true;
        }
        return false;
      });
    }
    if (!outcome) throw std::runtime_error("the loader was closed during this loop");
    try {
      if (outcome->error) std::rethrow_exception(outcome->error);
      outcome->batch.parcel->receive();
    } catch (...) {
      if (run->outlet.translate(std::current_exception())) throw py::error_already_set();
      throw;
    }
    return unpack(outcome->batch, *run->reading.plan, *run->reading.schema, run->outlet);
  }

  void close() {
    if (!run_) return;
    // Whatever threads may still use is leaked: after a fork, and when Ctrl-C ends the wait for a worker stuck in I/O.
    auto* run = new std::shared_ptr<Run>(std::move(run_));
    if (fork_.inherited()) return;
    Pipeline& pipeline = *(*run)->pipeline;
    pipeline.stop();
    wait_until([&](std::chrono::milliseconds timeout) { return pipeline.join(timeout); });
    busy_seconds_ = pipeline.busy_seconds();
    delete run;
  }

  double wait_seconds() const { return waiting_.seconds(); }
  double busy_seconds() const { return run_ ? run_->pipeline->busy_seconds() : busy_seconds_; }

 private:
  struct Run {
    Reading reading;
    Outlet outlet;
    std::unique_ptr<Pipeline> pipeline;

    ~Run() {
      WithoutGil released;  // This waits for copies in flight. Python has seen none of the tensors that it drops.
      pipeline.reset();
      outlet.delivery.reset();
    }
  };

  const ForkWitness fork_;
  std::shared_ptr<Run> run_;
  TimeTotal waiting_;
  double busy_seconds_ = 0;
};

}  // namespace

void bind_reading(py::module_& module) {
  py::enum_<Form>(module, "Form")
      .value("dense", Form::kDense)
      .value("ragged", Form::kRagged)
      .value("objects", Form::kObjects)
      .value("indices", Form::kIndex)
      .value("mask", Form::kMask);
  py::class_<Reading>(module, "Reading").def(py::init(&plan_reading));
  py::class_<Reader>(module, "Reader").def(py::init<Reading>()).def("read", &Reader::read);
  py::class_<Loop>(module, "Loop")
      .def(py::init<const Reading&, std::shared_ptr<Schedule>, const py::capsule&, size_t, size_t>())
      .def("next", &Loop::next)
      .def("close", &Loop::close)
      .def_property_readonly("wait_seconds", &Loop::wait_seconds)
      .def_property_readonly("busy_seconds", &Loop::busy_seconds);
}

}  // namespace pyloader
