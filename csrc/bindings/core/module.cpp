#include "bindings/core/bind.h"
#include "bindings/core/schema.h"
#include "common/error.h"

namespace pyloader {
namespace {

void set_error(const char* name, const std::exception& error) {
  // Messages hold file names, which need not be UTF-8.
  const py::object message = checked(PyUnicode_DecodeFSDefault(error.what()));
  PyErr_SetObject(py::module_::import("pyloader.errors").attr(name).ptr(), message.ptr());
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  py::register_local_exception_translator([](std::exception_ptr pointer) {
    try {
      std::rethrow_exception(pointer);
    } catch (const StepError& error) {
      set_error("TransformError", error);
    } catch (const DataError& error) {
      set_error("CorruptDataError", error);
    } catch (const StorageError& error) {
      set_error("StorageError", error);
    }
  });
  py::class_<CompiledSchema, std::shared_ptr<CompiledSchema>>(module, "CompiledSchema").def(py::init<py::handle>());
  bind_order(module);
  bind_sources(module);
  bind_chunks(module);
  bind_reading(module);
  bind_ranges(module);
  bind_images(module);
  bind_av(module);
  bind_queue(module);
  bind_iterables(module);
  bind_workers(module);
  bind_builder(module);
}

}  // namespace pyloader
