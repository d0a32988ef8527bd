// Carries a CPU step's fault to Python with its slots, also from inside a compiled graph. A call of an op ends in
// torch's pybind11, which keeps only the message of most C++ exceptions, but lets this kind raise what it likes.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "../csrc/step.h"

namespace py = pybind11;

namespace prelayer::ext {
namespace {

PyObject* make_error;

struct BatchError : py::builtin_exception {
  explicit BatchError(const cpu::BadBatch& fault) : builtin_exception(fault.what()), slots(fault.slots) {}

  void set_error() const override {
    if (PyObject* error = PyObject_CallFunction(make_error, "sO", what(), py::cast(slots).ptr())) {
      PyErr_SetObject(PyExceptionInstance_Class(error), error);
      Py_DECREF(error);
    }
  }

  std::vector<int64_t> slots;
};

}  // namespace

void bind_faults(py::module_& module) {
  module.attr("REFUSAL") = reinterpret_cast<uintptr_t>(+[](const char* text) { throw py::value_error(text); });
  module.def("fault_thrower", [](py::function make) {
    make_error = make.release().ptr();
    return reinterpret_cast<uintptr_t>(+[](const cpu::BadBatch& fault) { throw BatchError(fault); });
  });
}

}  // namespace prelayer::ext
