// prelayer._host: loops over host memory. Tensors come as addresses, so no torch type appears here;
// python/prelayer/positions/ checks them first. python/prelayer/_host.pyi names the arguments.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "../csrc/host/builder.h"
#include "../csrc/host/dense.h"
#include "../csrc/host/edit.h"
#include "../csrc/host/scan.h"
#include "../csrc/message.h"

namespace py = pybind11;

namespace prelayer::host {
namespace {

// `spans` is a prelayer.positions.spans.Spans.
SpanList span_list(const py::tuple& spans) {
  const auto words = spans[4].cast<std::string_view>();
  return {spans[0].cast<bool>(), spans[1].cast<int32_t>(), spans[2].cast<int32_t>(), spans[3].cast<int32_t>(),
          reinterpret_cast<const int32_t*>(words.data())};
}

// The fields of a Spans.
py::tuple encoded(const SpanWriter& writer, bool fractional, int32_t delta) {
  const std::vector<int32_t> words = writer.words();
  const py::bytes data(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int32_t));
  return py::make_tuple(fractional, writer.num_spans(), writer.num_tokens(), delta, data);
}

template <typename T>
std::array<T, kMaxDims> per_axis(const Builder& builder, const std::vector<T>& values) {
  PRELAYER_REQUIRE(std::ssize(values) == builder.num_dims(), "expected ", builder.num_dims(), " axes, got ",
                   values.size());
  std::array<T, kMaxDims> axes{};
  std::copy(values.begin(), values.end(), axes.begin());
  return axes;
}

void bind_spans(py::module_& module) {
  module.def("compress", [](uintptr_t address, int num_dims, int32_t num_tokens, bool fractional, int32_t delta) {
    const SpanWriter writer = fractional
                                  ? compress(reinterpret_cast<const float*>(address), num_dims, num_tokens, delta)
                                  : compress(reinterpret_cast<const int64_t*>(address), num_dims, num_tokens, delta);
    return encoded(writer, fractional, delta);
  });
  module.def("expand",
             [](const py::tuple& spans, int num_dims, int64_t start, int64_t stop, uintptr_t address, int64_t stride) {
               const SpanList list = span_list(spans);
               if (list.fractional)
                 return expand(list, num_dims, start, stop, reinterpret_cast<float*>(address), stride);
               expand(list, num_dims, start, stop, reinterpret_cast<int64_t*>(address), stride);
             });
  module.def("is_well_formed", [](const py::tuple& spans, int num_dims) {
    return is_well_formed(span_list(spans), num_dims, py::len(spans[4]) / sizeof(int32_t));
  });
  module.def("is_in_range", [](const py::tuple& spans, int num_dims, int32_t num_tokens) {
    return is_in_range(span_list(spans), num_dims, num_tokens);
  });
  module.def("shift", [](const py::tuple& spans, int num_dims, int32_t count) {
    const SpanList list = span_list(spans);
    return encoded(shift(list, num_dims, count), false, list.delta);
  });
  module.def("truncate", [](const py::tuple& spans, int num_dims, int32_t num_tokens, int32_t delta) {
    return encoded(truncate(span_list(spans), num_dims, num_tokens, delta), false, delta);
  });
  module.def("first_fraction", [](const py::tuple& spans, int num_dims, int64_t num_tokens) {
    return first_fraction(span_list(spans), num_dims, num_tokens);
  });
}

void bind_scans(py::module_& module) {
  module.def("find_sequences",
             [](uintptr_t mask, int64_t rows, int64_t length, const std::vector<int64_t>& boundaries) {
               return find_sequences(reinterpret_cast<const int64_t*>(mask), rows, length, boundaries);
             });
  module.def("find_runs",
             [](uintptr_t values, const Pieces& pieces, const std::optional<std::vector<int64_t>>& wanted) {
               return find_runs(reinterpret_cast<const int64_t*>(values), pieces, wanted ? &*wanted : nullptr);
             });
  module.def("unmasked_spans", [](uintptr_t mask, int32_t count, uintptr_t rows, int64_t row_stride) {
    const auto spans = unmasked_spans(reinterpret_cast<const uint8_t*>(mask), count, rows, row_stride);
    return py::bytes(reinterpret_cast<const char*>(spans.data()), spans.size() * sizeof(RowSpan));
  });
}

void bind_builder(py::module_& module) {
  using Steps = std::vector<int32_t>;
  py::class_<Builder>(module, "Builder")
      .def(py::init<int, bool>())
      .def_readwrite("cursor", &Builder::cursor)
      .def_property_readonly("num_tokens", [](const Builder& self) { return self.writer().num_tokens(); })
      .def("sum", &Builder::sum)
      .def("time_of", [](const Builder& self, int64_t frame, float seconds,
                         float rate) { return self.time_of({seconds, rate, false}, frame); })
      .def("add_text_until", &Builder::add_text_until)
      .def("add_text_part", &Builder::add_text_part)
      .def("add_frames",
           [](Builder& self, int64_t frames, int32_t height, int32_t width, float seconds, float rate, bool rate_first,
              bool diagonal) { self.add_frames(frames, height, width, {seconds, rate, rate_first}, diagonal); })
      .def("add_grid",
           [](Builder& self, int64_t length, const std::vector<double>& base, int32_t width, const Steps& across,
              const Steps& down) {
             return self.add_grid(length, per_axis(self, base), {width, per_axis(self, across), per_axis(self, down)});
           })
      .def("add_tokens",
           [](Builder& self, const std::vector<std::vector<double>>& points) {
             for (const auto& point : points) self.add_token(per_axis(self, point));
           })
      .def("finish", [](Builder& self, int64_t num_tokens, std::optional<double> delta) {
        const int32_t word = self.word(self.finish(num_tokens, delta));
        return encoded(self.writer(), self.fractional(), word);
      });
}

}  // namespace
}  // namespace prelayer::host

namespace prelayer::ext {
void bind_commit(pybind11::module_& module);
void bind_direct(pybind11::module_& module);
void bind_faults(pybind11::module_& module);
}  // namespace prelayer::ext

PYBIND11_MODULE(_host, module) {
  prelayer::ext::bind_commit(module);
  prelayer::ext::bind_direct(module);
  prelayer::ext::bind_faults(module);
  prelayer::host::bind_spans(module);
  prelayer::host::bind_scans(module);
  prelayer::host::bind_builder(module);
}
