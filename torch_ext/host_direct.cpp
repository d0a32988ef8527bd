// Python's side of a direct call. It reads tensors through DLPack's C exchange API, so needs no torch types.
#include <ATen/dlpack.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <vector>

#include "direct.h"

namespace py = pybind11;

namespace prelayer::ext {
namespace {

constexpr size_t kMaxArguments = 24;

DType dtype_of(DLDataType type) {
  if (type.code == kDLFloat && type.bits == 32) return DType::kFloat32;
  if (type.code == kDLFloat && type.bits == 16) return DType::kFloat16;
  if (type.code == kDLBfloat && type.bits == 16) return DType::kBFloat16;
  if (type.code == kDLFloat8_e4m3fn) return DType::kFloat8E4M3;
  if (type.code == kDLFloat8_e5m2) return DType::kFloat8E5M2;
  if (type.code == kDLInt && type.bits == 32) return DType::kInt32;
  return type.code == kDLInt && type.bits == 64 ? DType::kInt64 : DType::kOther;
}

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Set once, when the module is loaded. Without `describe`, every call takes the dispatcher.
py::handle tensor_type, parameter_type;
DLPackDLTensorFromPyObjectNoSync describe = nullptr;

// False unless `object` is a plain tensor whose memory holds its values as they are.
bool read_tensor(py::handle object, View& view) {
  const py::handle type = py::type::handle_of(object);
  if (describe == nullptr || !(type.is(tensor_type) || type.is(parameter_type))) return false;
  DLTensor t;
  if (describe(object.ptr(), &t) != 0) {  // sparse, nested, or without memory of its own
    PyErr_Clear();
    return false;
  }
  const bool on_cpu = t.device.device_type == kDLCPU;
  const DType dtype = dtype_of(t.dtype);
  if (!(on_cpu || t.device.device_type == kDLCUDA) || dtype == DType::kOther || t.data == nullptr) return false;
  // torch negates lazily only the imaginary parts of a conjugate, which never lie side by side.
  if (t.ndim > 0 && t.strides[t.ndim - 1] != 1 && object.attr("is_neg")().cast<bool>()) return false;
  char* data = static_cast<char*>(t.data) + t.byte_offset;
  view = {data, t.shape, t.strides, t.ndim, dtype, on_cpu ? -1 : t.device.device_id};
  return true;
}

bool read(PyObject* object, Value& value) {
  if (PyBool_Check(object)) {
    value = object == Py_True;
  } else if (PyFloat_CheckExact(object)) {
    value = PyFloat_AS_DOUBLE(object);
  } else if (PyLong_CheckExact(object)) {
    int overflow;
    value = int64_t{PyLong_AsLongLongAndOverflow(object, &overflow)};
    return overflow == 0;
  } else {
    return object == Py_None || read_tensor(object, value.emplace<View>());
  }
  return true;
}

// The address, dtype, shape and strides of a pair of plain matrices that need no gradients, or None. Every small step
// calls this, so it does without pybind11's dispatch.
PyObject* geometry(PyObject*, PyObject* pair) try {
  static const py::handle needs_gradients = PyUnicode_InternFromString("requires_grad");
  if (!PyTuple_Check(pair) || PyTuple_GET_SIZE(pair) != 2) Py_RETURN_NONE;
  std::array<int64_t, 6> words[2];
  for (const int i : {0, 1}) {
    const py::handle tensor = PyTuple_GET_ITEM(pair, i);
    View v;
    if (!read_tensor(tensor, v) || v.rank != 2 || tensor.attr(needs_gradients).ptr() != Py_False) Py_RETURN_NONE;
    words[i] = {
        reinterpret_cast<int64_t>(v.data), int64_t(v.dtype), v.sizes[0], v.sizes[1], v.strides[0], v.strides[1]};
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words), sizeof words);
} catch (py::error_already_set& error) {
  error.restore();
  return nullptr;
}

class DirectCall {
 public:
  DirectCall(uintptr_t cpu, uintptr_t cuda, std::vector<size_t> written, py::list observers,
             py::function increment_version)
      : ops_{reinterpret_cast<DirectOp>(cpu), reinterpret_cast<DirectOp>(cuda)},
        written_(std::move(written)),
        observers_(std::move(observers)),
        increment_version_(std::move(increment_version)) {}

  // False, with nothing done, if this call is one for the dispatcher.
  bool operator()(const py::tuple& arguments) const {
    const size_t count = arguments.size();
    if (count == 0 || count > kMaxArguments) return false;
    for (const py::handle observer : observers_) {
      if (PyObject_IsTrue(checked(PyObject_CallNoArgs(observer.ptr())).ptr())) return false;
    }
    Value values[kMaxArguments];
    for (size_t i = 0; i < count; ++i) {
      if (!read(PyTuple_GET_ITEM(arguments.ptr(), i), values[i])) return false;
    }
    const View* first = std::get_if<View>(values);
    const DirectOp op = first ? ops_[first->device_index >= 0] : nullptr;
    if (op == nullptr) return false;
    {
      const py::gil_scoped_release release;
      if (!op({values, count})) return false;
    }
    py::list written;
    for (const size_t i : written_) {
      if (std::holds_alternative<View>(values[i])) written.append(arguments[i]);
    }
    checked(PyObject_CallOneArg(increment_version_.ptr(), written.ptr()));
    return true;
  }

 private:
  DirectOp ops_[2];
  std::vector<size_t> written_;
  py::list observers_;
  py::function increment_version_;
};

}  // namespace

void bind_direct(py::module_& module) {
  const py::module_ torch = py::module_::import("torch");
  tensor_type = py::object(torch.attr("Tensor")).release();
  parameter_type = py::object(torch.attr("nn").attr("Parameter")).release();
  if (const py::object capsule = py::getattr(tensor_type, "__dlpack_c_exchange_api__", py::none());
      !capsule.is_none()) {
    const auto* api = py::capsule(capsule).get_pointer<DLPackExchangeAPI>();
    if (api->header.version.major == DLPACK_MAJOR_VERSION) describe = api->dltensor_from_py_object_no_sync;
  }
  module.attr("READS_TENSORS") = describe != nullptr;
  static PyMethodDef method{"geometry", geometry, METH_O, nullptr};
  module.attr("geometry") = checked(PyCFunction_New(&method, nullptr));
  py::class_<DirectCall>(module, "DirectCall")
      .def(py::init<uintptr_t, uintptr_t, std::vector<size_t>, py::list, py::function>())
      .def("run", &DirectCall::operator());
}

}  // namespace prelayer::ext
