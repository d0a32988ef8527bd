// The last act of an admission. Python could be interrupted, or fork on another thread, between any two of its lines;
// from here to the last change, the GIL is held and no bytecode runs but that of the writers.
#include <pybind11/pybind11.h>

#include <vector>

namespace py = pybind11;

namespace prelayer::ext {
namespace {

// Calls each writer, then makes each change: (dict, key, value) sets an item, and (dict, key) removes any.
void commit(const py::list& writers, const py::list& changes) {
  std::vector<py::object> released;  // freed last, since freeing a tensor may let other threads run
  const auto apply = [&] {
    for (const py::handle write : writers) write();
    for (const py::handle item : changes) {
      PyObject *holder = PyTuple_GET_ITEM(item.ptr(), 0), *key = PyTuple_GET_ITEM(item.ptr(), 1);
      PyObject* held = PyDict_GetItemWithError(holder, key);
      if (held) released.push_back(py::reinterpret_borrow<py::object>(held));
      if (PyErr_Occurred()) throw py::error_already_set();
      const bool sets = PyTuple_GET_SIZE(item.ptr()) == 3;
      if (sets ? PyDict_SetItem(holder, key, PyTuple_GET_ITEM(item.ptr(), 2)) : held && PyDict_DelItem(holder, key)) {
        throw py::error_already_set();
      }
    }
  };
  try {
    apply();
  } catch (const py::error_already_set&) {
    // A writer in Python was stopped, before or after its write. Doing it all again is right in both cases. If that
    // fails too, a table may point at the old rows or the new, and neither is ever freed.
    changes.inc_ref();
    apply();
    changes.dec_ref();
    throw;
  }
}

}  // namespace

void bind_commit(py::module_& module) { module.def("commit", commit); }

}  // namespace prelayer::ext
