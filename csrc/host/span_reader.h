// Reads encoded spans whole, where span.h reads them a token at a time.
#pragma once

#include <algorithm>

#include "span_writer.h"

namespace prelayer::host {

struct Span {
  int64_t start = 0;
  int64_t stop = 0;
  Axes base{};
  Shape shape;
  const int32_t* raw = nullptr;  // [length][num_dims], or null for a grid
  int num_dims = 0;
  bool fractional = false;

  // Of token k of this span.
  Position at(int64_t k, int axis) const {
    if (raw) return {raw[k * num_dims + axis], 0, fractional};
    return {base[axis], k / shape.width * shape.row_step[axis] + k % shape.width * shape.column_step[axis], fractional};
  }

  // Calls visit(k) for each token that may hold an axis's least or greatest value.
  template <typename Visit>
  void for_each_extreme(Visit visit) const {
    const int64_t length = stop - start, width = shape.width;
    if (raw) {
      for (int64_t k = 0; k < length; ++k) visit(k);
      return;
    }
    // A grid's extremes lie at its corners, and its last row may be short.
    const int64_t last_row = (length - 1) / width * width;
    for (const int64_t k : {int64_t{0}, std::min(width, length) - 1, last_row - 1, last_row, length - 1}) {
      if (k >= 0) visit(k);
    }
  }
};

// Calls visit(span, first, last) for each stored span that overlaps the tokens from `start` up to `stop`.
// The overlap is the span's own tokens from `first` up to `last`.
template <typename Visit>
void for_each_span(const SpanList& list, int num_dims, int64_t start, int64_t stop, Visit visit) {
  const int32_t* starts = list.words;
  const int64_t count = list.num_spans;
  int64_t i = start < list.end ? last_at_most(count, start, [starts](int32_t j) { return starts[j]; }) : count;
  for (; i < count && std::max<int64_t>(start, starts[i]) < stop; ++i) {
    const int32_t* record = list.words + count + i * (1 + num_dims);
    const int32_t* shape = list.words + count * (2 + num_dims) + record[0];
    Span span{starts[i], i + 1 < count ? starts[i + 1] : list.end, {}, {}, nullptr, num_dims, list.fractional != 0};
    std::copy_n(record + 1, num_dims, span.base.begin());
    if (shape[0] == 0) {
      span.raw = shape + 1;
    } else {
      span.shape.width = shape[0];
      std::copy_n(shape + 1, num_dims, span.shape.column_step.begin());
      std::copy_n(shape + 1 + num_dims, num_dims, span.shape.row_step.begin());
    }
    visit(span, std::max(start, span.start) - span.start, std::min(stop, span.stop) - span.start);
  }
}

}  // namespace prelayer::host
