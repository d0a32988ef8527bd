// The positions of one prompt, encoded as int32 words:
//
//   starts   [num_spans]                 first token of each span, ascending from 0
//   spans    [num_spans][1 + num_dims]   offset of its shape in the pool, then a base per axis
//   pool     shapes, each one of
//              grid   width > 0, column_step[num_dims], row_step[num_dims]
//              raw    0, values[length][num_dims]
//
// Token k of a grid span is at base + (k / width) * row_step + (k % width) * column_step. Spans of one
// shape (the frames of a video, all text) share its record. In a fractional layout, bases and raw values
// are float32 bits. Tokens from `end` on have no span: they are text, at index + delta on every axis.
#pragma once

#include "common.h"

namespace prelayer {

// Width of a grid that is a single row.
constexpr int32_t kOneRow = INT32_MAX;

// One axis of one token. Kept as a sum because a fractional base must be rounded exactly once.
struct Position {
  int32_t base = 0;
  int64_t offset = 0;
  bool fractional = false;

  PRELAYER_INLINE int64_t as_int() const { return base + offset; }
  PRELAYER_INLINE float as_float() const {
    return fractional ? bit_cast<float>(base) + static_cast<float>(offset) : static_cast<float>(as_int());
  }
};

struct SpanList {
  int32_t fractional;
  int32_t num_spans;
  int32_t end;
  int32_t delta;
  const int32_t* words;

  // Calls visit(axis, position) for every axis of the token at `index` >= 0.
  template <typename Visit>
  PRELAYER_INLINE void visit(int64_t index, int num_dims, Visit visit) const {
    const bool is_float = fractional != 0;
    if (index >= end) {
      PRELAYER_NO_UNROLL
      for (int axis = 0; axis < num_dims; ++axis) visit(axis, Position{delta, index, is_float});
      return;
    }
    const int32_t* starts = words;
    const int64_t i = last_at_most(num_spans, index, [starts](int32_t j) { return starts[j]; });
    const int32_t* span = words + num_spans + i * (1 + num_dims);
    const int32_t* shape = words + int64_t{num_spans} * (2 + num_dims) + span[0];
    const int32_t k = static_cast<int32_t>(index) - starts[i];
    const int32_t width = *shape++;
    if (width == 0) {
      const int32_t* values = shape + int64_t{k} * num_dims;
      PRELAYER_NO_UNROLL
      for (int axis = 0; axis < num_dims; ++axis) visit(axis, Position{values[axis], 0, is_float});
      return;
    }
    const int64_t row = k / width, column = k % width;
    PRELAYER_NO_UNROLL
    for (int axis = 0; axis < num_dims; ++axis) {
      const int64_t offset = column * shape[axis] + row * shape[num_dims + axis];
      visit(axis, Position{span[1 + axis], offset, is_float});
    }
  }
};

// Writes to a float32, int32 or int64 element.
PRELAYER_INLINE void store_position(char* address, DType dtype, Position position) {
  if (dtype == DType::kInt64) {
    *reinterpret_cast<int64_t*>(address) = position.as_int();
  } else if (dtype == DType::kInt32) {
    *reinterpret_cast<int32_t*>(address) = static_cast<int32_t>(position.as_int());
  } else {
    *reinterpret_cast<float*>(address) = position.as_float();
  }
}

}  // namespace prelayer
