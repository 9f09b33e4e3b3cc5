#include "bindings/core/unpack.h"

#include <pybind11/numpy.h>

#include "common/error.h"
#include "common/prefetch.h"

namespace pyloader {
namespace {

// For short ASCII, which names and labels mostly are, Python's decoder spends longer on setting up than on the text.
inline PyObject* to_text(const char* bytes, int64_t size) {
  uint64_t bits = 0x80;
  if (size >= 8 && size <= 64) {
    bits = load_unaligned<uint64_t>(bytes + size - 8);
    for (int64_t i = 0; i + 8 < size; i += 8) bits |= load_unaligned<uint64_t>(bytes + i);
  } else if (size >= 2 && size < 8) {  // Python shares its strings of one character.
    bits = 0;
    for (int64_t i = 0; i < size; ++i) bits |= static_cast<uint8_t>(bytes[i]);
  }
  if (bits & 0x8080808080808080) return PyUnicode_DecodeUTF8(bytes, size, nullptr);
  PyObject* text = PyUnicode_New(size, 127);
  if (text) std::memcpy(PyUnicode_1BYTE_DATA(text), bytes, size);
  return text;
}

class Unpacker {
 public:
  Unpacker(Batch& batch, const CompiledSchema& schema, const Outlet& outlet)
      : batch_(batch), schema_(schema), outlet_(outlet), next_(batch.tape.data()) {}

  py::object output(const Output& output, const Field& field, py::handle previous) {
    if (output.kind == Output::kObjects) return objects(field);
    if (output.kind == Output::kHostTwin && !outlet_.delivery->to_device()) {
      return py::reinterpret_borrow<py::object>(previous);
    }
    if (output.kind != Output::kTensorPerRow) return tensor();
    py::list rows;
    for (auto left = read<uint64_t>(); left > 0; --left) rows.append(tensor());
    return rows;
  }

 private:
  template <class T>
  T read() {
    return load_unaligned<T>(std::exchange(next_, next_ + sizeof(T)));
  }
  const char* skip(size_t bytes) { return reinterpret_cast<const char*>(std::exchange(next_, next_ + bytes)); }

  py::object tensor() { return checked(outlet_.take(*batch_.batch_buffers, tensors_++)); }

  py::object text() {
    const auto size = read<int64_t>();
    return checked(to_text(skip(size), size));
  }

  py::object objects(const Field& field) {
    const Layout& node = field.layout;
    const bool plain_text = node.kind == Kind::kText && !node.optional && schema_[node].finish.is_none();
    py::list rows(batch_.indices.size());
    for (size_t row = 0; row < batch_.indices.size(); ++row) {
      prefetch_line(reinterpret_cast<uintptr_t>(next_) + 8 * kLineBytes);  // Another core wrote the tape.
      try {
        PyList_SET_ITEM(rows.ptr(), row, (plain_text ? text() : value(node)).release().ptr());
      } catch (py::error_already_set& error) {
        if (!error.matches(PyExc_Exception)) throw;
        const py::object file = checked(PyUnicode_DecodeFSDefaultAndSize(file_.data(), file_.size()));
        py::module_::import("pyloader.errors")
            .attr("raise_undecodable")(error.value(), batch_.indices[row], field.name, file);
      }
    }
    return rows;
  }

  py::object value(const Layout& node) {
    if (node.optional && !read<uint8_t>()) return py::none();
    const bool upright = node.kind == Kind::kBytes && load_unaligned<uint64_t>(next_) & kUprightBit;
    py::object plain = plain_value(node);
    const py::object& finish = schema_[node].finish;
    if (!finish.is_none())
      plain = upright ? finish(plain, true) : checked(PyObject_CallOneArg(finish.ptr(), plain.ptr()));
    file_ = "";
    return plain;
  }

  py::object plain_value(const Layout& node) {
    switch (node.kind) {
      case Kind::kNull:
        return py::none();
      case Kind::kNumber:
        return checked(number(node.dtype));
      case Kind::kText:
        return text();
      case Kind::kBytes: {
        const uint64_t marked = read<uint64_t>(), size = marked & ~(kUprightBit | kNamedBit);
        const char* const content = skip(size);
        if (marked & kNamedBit) {
          const auto length = read<uint64_t>();
          file_ = {skip(length), length};
        }
        return checked(PyBytes_FromStringAndSize(content, size));
      }
      case Kind::kList: {
        const auto size = read<int64_t>();
        py::object list = checked(PyList_New(size));
        for (int64_t i = 0; i < size; ++i) PyList_SET_ITEM(list.ptr(), i, value(node.children[0]).release().ptr());
        return list;
      }
      case Kind::kMap: {
        py::dict map;
        const std::vector<Layout>& entry = node.children[0].children;
        for (auto left = read<int64_t>(); left > 0; --left) {
          const py::object key = value(entry[0]);
          map[key] = value(entry[1]);
        }
        return map;
      }
      case Kind::kStruct: {
        py::dict members;
        for (size_t i = 0; i < node.children.size(); ++i) {
          members[PyTuple_GET_ITEM(schema_[node].keys.ptr(), i)] = value(node.children[i]);
        }
        return members;
      }
      case Kind::kTuple: {
        py::tuple members(node.children.size());
        for (size_t i = 0; i < node.children.size(); ++i) {
          PyTuple_SET_ITEM(members.ptr(), i, value(node.children[i]).release().ptr());
        }
        return members;
      }
      case Kind::kArray:
      case Kind::kRows:
      case Kind::kShaped:
        break;
    }
    return tensor();
  }

  // Types that Python's own numbers cannot stand for come as their bytes.
  PyObject* number(DType dtype) {
    if (dtype.kind == 'b') return PyBool_FromLong(read<uint8_t>());
    if (dtype.kind == 'f' && dtype.size == 8) return PyFloat_FromDouble(read<double>());
    if (dtype.kind == 'f' && dtype.size == 4) return PyFloat_FromDouble(read<float>());
    if (dtype.kind != 'i' && dtype.kind != 'u') return PyBytes_FromStringAndSize(skip(dtype.size), dtype.size);
    uint64_t bits = 0;
    std::memcpy(&bits, skip(dtype.size), dtype.size);
    const int unused = 64 - 8 * dtype.size;
    return dtype.kind == 'u' ? PyLong_FromUnsignedLongLong(bits)
                             : PyLong_FromLongLong(static_cast<int64_t>(bits << unused) >> unused);
  }

  Batch& batch_;
  const CompiledSchema& schema_;
  const Outlet& outlet_;
  std::string_view file_ = "";  // The one that is being decoded, if any.
  const uint8_t* next_;
  size_t tensors_ = 0;
};

class NumpyBuffers final : public BatchBuffers {
 public:
  struct Array {
    std::unique_ptr<uint8_t[]> data;
    std::vector<int64_t> shape;
    py::handle dtype;
  };

  uint8_t* data(size_t tensor) override { return arrays[tensor].data.get(); }
  void send() override {}
  void receive() override {}

  static PyObject* take(BatchBuffers& batch_buffers, size_t tensor) {
    Array& array = static_cast<NumpyBuffers&>(batch_buffers).arrays[tensor];
    const py::capsule owner(array.data.get(), [](void* data) { delete[] static_cast<uint8_t*>(data); });
    return py::array(py::reinterpret_borrow<py::dtype>(array.dtype), array.shape, array.data.release(), owner)
        .release()
        .ptr();
  }

  std::vector<Array> arrays;
};

class NumpyDelivery final : public Delivery {
 public:
  explicit NumpyDelivery(const CompiledSchema& schema) {
    collect(schema, schema.layout);
    carriers_[named_dtype("int64").code] = py::dtype::of<int64_t>();  // For cleaned fields. numpy keeps it alive.
  }

  bool to_device() const override { return false; }
  void enter_thread() override {}
  std::unique_ptr<BatchBuffers> open(std::span<const TensorSpec> tensors, std::unique_ptr<BatchBuffers>) override {
    auto batch_buffers = std::make_unique<NumpyBuffers>();
    for (const TensorSpec& spec : tensors) {
      batch_buffers->arrays.push_back({std::unique_ptr<uint8_t[]>(new uint8_t[spec.bytes]),
                                       {spec.shape.begin(), spec.shape.end()},
                                       carriers_[spec.dtype.code]});
    }
    return batch_buffers;
  }

 private:
  void collect(const CompiledSchema& schema, const Layout& node) {
    if (node.has_elements()) carriers_[node.dtype.code] = schema[node].carrier;
    for (const Layout& child : node.children) collect(schema, child);
  }

  py::handle carriers_[256];  // Borrowed from the schema.
};

}  // namespace

py::array to_numpy(Buffer buffer) {
  buffer.extend(0);  // Even an empty array needs an address.
  auto* kept = new Buffer(std::move(buffer));
  const py::capsule owner(kept, [](void* pointer) { delete static_cast<Buffer*>(pointer); });
  return py::array_t<uint8_t>(kept->size(), kept->data(), owner);
}

py::list to_python(std::vector<ColumnBuilder::Buffers> columns) {
  py::list result;
  for (ColumnBuilder::Buffers& column : columns) {
    result.append(py::make_tuple(column.rows, to_numpy(std::move(column.validity)), to_numpy(std::move(column.offsets)),
                                 to_numpy(std::move(column.values))));
  }
  return result;
}

py::list unpack(Batch& batch, const Plan& plan, const CompiledSchema& schema, const Outlet& outlet) {
  Unpacker unpacker(batch, schema, outlet);
  py::list values(plan.outputs.size());
  py::handle value;
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    value = unpacker.output(plan.outputs[i], plan.fields[plan.outputs[i].field], value).release();
    PyList_SET_ITEM(values.ptr(), i, value.ptr());
  }
  return values;
}

NumpyOutlet::NumpyOutlet(const CompiledSchema& schema)
    : Outlet{std::make_shared<NumpyDelivery>(schema), NumpyBuffers::take,
             [](const std::exception_ptr&) { return false; }} {}

}  // namespace pyloader
