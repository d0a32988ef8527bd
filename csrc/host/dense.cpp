#include "dense.h"

#include <cmath>
#include <type_traits>

#include "span_reader.h"

namespace prelayer::host {
namespace {

// A shorter pattern takes more room as a span than as raw values.
constexpr int32_t kMinSpanLength = 4;

struct Grid {
  int32_t start = 0;
  int32_t stop = 0;
  Shape shape;
};

template <typename T>
struct Dense {
  static constexpr bool kFractional = std::is_same_v<T, float>;

  const T* values;
  int num_dims;
  int32_t num_tokens;

  T at(int axis, int32_t token) const { return values[int64_t{axis} * num_tokens + token]; }

  int32_t word(int axis, int32_t token) const {
    if constexpr (kFractional) return bit_cast<int32_t>(at(axis, token));
    return static_cast<int32_t>(at(axis, token));
  }

  Axes words(int32_t token) const {
    Axes result{};
    for (int axis = 0; axis < num_dims; ++axis) result[axis] = word(axis, token);
    return result;
  }

  bool equals(int axis, int32_t token, int32_t base, int64_t offset) const {
    const Position position{base, offset, kFractional};
    if constexpr (kFractional) return position.as_float() == at(axis, token);
    return position.as_int() == at(axis, token);
  }

  bool is_text(int32_t token, int32_t delta) const {
    for (int axis = 0; axis < num_dims; ++axis) {
      if (!equals(axis, token, delta, token)) return false;
    }
    return true;
  }

  // Only a guess: a step that is fractional or too large then fails to match.
  Axes step_between(int32_t from, int32_t to) const {
    Axes step{};
    for (int axis = 0; axis < num_dims; ++axis) {
      const double difference = static_cast<double>(at(axis, to)) - static_cast<double>(at(axis, from));
      if (std::abs(difference) <= INT32_MAX) step[axis] = static_cast<int32_t>(std::llround(difference));
    }
    return step;
  }

  // How many tokens from `first` on, `limit` at most, continue row `row` of the grid.
  int32_t run_length(const Grid& grid, int64_t row, int32_t first, int32_t limit) const {
    for (int32_t column = 0; column < limit; ++column) {
      for (int axis = 0; axis < num_dims; ++axis) {
        const int64_t offset = row * grid.shape.row_step[axis] + int64_t{column} * grid.shape.column_step[axis];
        if (!equals(axis, first + column, word(axis, grid.start), offset)) return column;
      }
    }
    return limit;
  }

  // The longest grid that starts at `start` and stops by `end`.
  Grid grid_at(int32_t start, int32_t end) const {
    Grid grid{start, start + 1, {}};
    if (grid.stop == end) return grid;
    grid.shape.column_step = step_between(start, start + 1);
    const int32_t width = run_length(grid, 0, start, end - start);
    grid.stop = start + width;
    if (grid.stop == end) return grid;

    Grid tall = grid;
    tall.shape.width = width;
    tall.shape.row_step = step_between(start, grid.stop);
    // A row counts only if it ends where the first did: part of a longer row would put the next span out of
    // step with its grid.
    int64_t row = 1;
    while (run_length(tall, row, tall.stop, std::min(width + 1, end - tall.stop)) == width) {
      tall.stop += width;
      ++row;
    }
    return row > 1 ? tall : grid;
  }

  void write(SpanWriter& writer, const Grid& grid) const {
    if (grid.stop - grid.start >= kMinSpanLength) {
      return writer.add_grid(grid.stop - grid.start, words(grid.start), grid.shape);
    }
    for (int32_t token = grid.start; token < grid.stop; ++token) writer.add_raw_token(words(token));
  }
};

}  // namespace

template <typename T>
SpanWriter compress(const T* values, int num_dims, int32_t num_tokens, int32_t delta) {
  const Dense<T> dense{values, num_dims, num_tokens};
  int32_t end = num_tokens;
  while (end > 0 && dense.is_text(end - 1, delta)) --end;

  SpanWriter writer(num_dims);
  Grid previous;
  while (previous.stop < end) {
    Grid next = dense.grid_at(previous.stop, end);
    // An image's first token continues the text before it. Hand it back if the image then reaches further.
    if (previous.stop > previous.start) {
      const Grid earlier = dense.grid_at(previous.stop - 1, end);
      if (earlier.stop >= next.stop) next = earlier;
    }
    previous.stop = next.start;
    dense.write(writer, previous);
    previous = next;
  }
  dense.write(writer, previous);
  return writer;
}

template SpanWriter compress(const int64_t*, int, int32_t, int32_t);
template SpanWriter compress(const float*, int, int32_t, int32_t);

template <typename T>
void expand(const SpanList& spans, int num_dims, int64_t start, int64_t stop, T* out, int64_t row_stride) {
  for (int axis = 0; axis < num_dims; ++axis) {
    T* to = out + axis * row_stride;
    const auto write_line = [&to](Position position, int64_t step, int64_t count) {
      for (int64_t i = 0; i < count; ++i, position.offset += step) {
        if constexpr (std::is_same_v<T, float>) {
          to[i] = position.as_float();
        } else {
          to[i] = position.as_int();
        }
      }
      to += count;
    };
    for_each_span(spans, num_dims, start, stop, [&](const Span& span, int64_t k, int64_t last) {
      for (int64_t count; k < last; k += count) {
        count = span.raw ? 1 : std::min(last - k, span.shape.width - k % span.shape.width);
        write_line(span.at(k, axis), span.shape.column_step[axis], count);
      }
    });
    const int64_t text = std::max<int64_t>(start, spans.end);
    if (text < stop) write_line({spans.delta, text, spans.fractional != 0}, 1, stop - text);
  }
}

template void expand(const SpanList&, int, int64_t, int64_t, int64_t*, int64_t);
template void expand(const SpanList&, int, int64_t, int64_t, float*, int64_t);

bool is_well_formed(const SpanList& spans, int num_dims, int64_t num_words) {
  const int64_t count = spans.num_spans, pool_start = count * (2 + num_dims);
  if (count <= 0) return count == 0 && spans.end == 0;
  if (pool_start > num_words || spans.words[0] != 0) return false;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t length = int64_t{i + 1 < count ? spans.words[i + 1] : spans.end} - spans.words[i];
    const int64_t shape = pool_start + spans.words[count + i * (1 + num_dims)];
    if (length <= 0 || shape < pool_start || shape >= num_words || spans.words[shape] < 0) return false;
    if (shape + 1 + (spans.words[shape] == 0 ? length : 2) * num_dims > num_words) return false;
  }
  return true;
}

bool is_in_range(const SpanList& spans, int num_dims, int32_t num_tokens) {
  bool fits = true;
  const auto check = [&fits](Position position) {
    const double value = position.fractional ? double{position.as_float()} : static_cast<double>(position.as_int());
    fits &= value >= INT32_MIN && value <= INT32_MAX;
  };
  check({spans.delta, 0, spans.fractional != 0});
  if (num_tokens > spans.end) check({spans.delta, num_tokens - 1, spans.fractional != 0});
  for_each_span(spans, num_dims, 0, spans.end, [&](const Span& span, int64_t, int64_t) {
    span.for_each_extreme([&](int64_t k) {
      for (int axis = 0; axis < num_dims; ++axis) check(span.at(k, axis));
    });
  });
  return fits;
}

}  // namespace prelayer::host
