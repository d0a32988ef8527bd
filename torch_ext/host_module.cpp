// prelayer._host: loops over host memory. Tensors come as addresses, so no torch type appears here;
// python/prelayer/positions/ checks them first.
#include <pybind11/pybind11.h>

#include "../csrc/host/dense.h"

namespace py = pybind11;

namespace prelayer::host {
namespace {

// `spans` is a prelayer.positions.spans.Spans.
SpanList span_list(const py::tuple& spans) {
  const auto words = spans[4].cast<std::string_view>();
  return {spans[0].cast<bool>(), spans[1].cast<int32_t>(), spans[2].cast<int32_t>(), spans[3].cast<int32_t>(),
          reinterpret_cast<const int32_t*>(words.data())};
}

py::tuple compress_dense(uintptr_t address, int num_dims, int32_t num_tokens, bool fractional, int32_t delta) {
  const SpanWriter writer = fractional
                                ? compress(reinterpret_cast<const float*>(address), num_dims, num_tokens, delta)
                                : compress(reinterpret_cast<const int64_t*>(address), num_dims, num_tokens, delta);
  const std::vector<int32_t> words = writer.words();
  const py::bytes data(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int32_t));
  return py::make_tuple(fractional, writer.num_spans(), writer.num_tokens(), delta, data);
}

void expand_spans(const py::tuple& spans, int num_dims, int64_t start, int64_t stop, uintptr_t address) {
  const SpanList list = span_list(spans);
  const DType dtype = list.fractional ? DType::kFloat32 : DType::kInt64;
  const int64_t size = element_size(dtype);
  expand(list, num_dims, start, stop, {reinterpret_cast<char*>(address), (stop - start) * size, size, dtype});
}

bool well_formed(const py::tuple& spans, int num_dims) {
  return is_well_formed(span_list(spans), num_dims, py::len(spans[4]) / sizeof(int32_t));
}

}  // namespace
}  // namespace prelayer::host

namespace prelayer::ext {
void bind_direct(pybind11::module_& module);
}

PYBIND11_MODULE(_host, module) {
  prelayer::ext::bind_direct(module);
  module.def("compress", &prelayer::host::compress_dense);
  module.def("expand", &prelayer::host::expand_spans);
  module.def("is_well_formed", &prelayer::host::well_formed);
}
