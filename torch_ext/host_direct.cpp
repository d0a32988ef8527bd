// Python's side of a direct call. It reads tensors through DLPack's C exchange API, so needs no torch types.
#include <ATen/dlpack.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <vector>

#include "direct.h"

namespace py = pybind11;

namespace prelayer::ext {
namespace {

constexpr size_t kMaxArguments = 20;

DType dtype_of(DLDataType type) {
  if (type.code == kDLFloat && type.bits == 32) return DType::kFloat32;
  if (type.code == kDLFloat && type.bits == 16) return DType::kFloat16;
  if (type.code == kDLBfloat && type.bits == 16) return DType::kBFloat16;
  if (type.code == kDLInt && type.bits == 32) return DType::kInt32;
  return type.code == kDLInt && type.bits == 64 ? DType::kInt64 : DType::kOther;
}

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

class DirectCall {
 public:
  DirectCall(uintptr_t cpu, uintptr_t cuda, std::vector<size_t> written, py::tuple observers)
      : ops_{reinterpret_cast<DirectOp>(cpu), reinterpret_cast<DirectOp>(cuda)},
        written_(std::move(written)),
        observers_(std::move(observers)) {
    const py::module_ torch = py::module_::import("torch");
    tensor_type_ = torch.attr("Tensor");
    parameter_type_ = torch.attr("nn").attr("Parameter");
    increment_version_ = torch.attr("_C").attr("_increment_version");
    if (!py::hasattr(tensor_type_, "__dlpack_c_exchange_api__")) return;  // every call takes the dispatcher
    const py::capsule capsule = tensor_type_.attr("__dlpack_c_exchange_api__");
    const auto* api = capsule.get_pointer<DLPackExchangeAPI>();
    if (api->header.version.major == DLPACK_MAJOR_VERSION) describe_ = api->dltensor_from_py_object_no_sync;
  }

  // False, with nothing done, if this call is one for the dispatcher.
  bool operator()(const py::tuple& arguments) const {
    const size_t count = arguments.size();
    if (describe_ == nullptr || count == 0 || count > kMaxArguments) return false;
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
  bool read(PyObject* object, Value& value) const {
    const py::handle type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    if (type.is(tensor_type_) || type.is(parameter_type_)) return read_tensor(object, value);
    if (PyBool_Check(object)) {
      value = object == Py_True;
    } else if (PyFloat_CheckExact(object)) {
      value = PyFloat_AS_DOUBLE(object);
    } else if (PyLong_CheckExact(object)) {
      int overflow;
      value = int64_t{PyLong_AsLongLongAndOverflow(object, &overflow)};
      return overflow == 0;
    } else {
      return object == Py_None;
    }
    return true;
  }

  bool read_tensor(PyObject* object, Value& value) const {
    DLTensor t;
    if (describe_(object, &t) != 0) {  // sparse, nested, or without memory of its own
      PyErr_Clear();
      return false;
    }
    const bool on_cpu = t.device.device_type == kDLCPU;
    const DType dtype = dtype_of(t.dtype);
    if (!(on_cpu || t.device.device_type == kDLCUDA) || dtype == DType::kOther || t.data == nullptr) return false;
    value = View{static_cast<char*>(t.data) + t.byte_offset,
                 t.shape,
                 t.strides,
                 t.ndim,
                 dtype,
                 on_cpu ? -1 : t.device.device_id};
    return true;
  }

  DirectOp ops_[2];
  std::vector<size_t> written_;
  py::tuple observers_;
  py::object tensor_type_, parameter_type_, increment_version_;
  DLPackDLTensorFromPyObjectNoSync describe_ = nullptr;
};

}  // namespace

void bind_direct(py::module_& module) {
  py::class_<DirectCall>(module, "DirectCall")
      .def(py::init<uintptr_t, uintptr_t, std::vector<size_t>, py::tuple>())
      .def("run", &DirectCall::operator());
}

}  // namespace prelayer::ext
