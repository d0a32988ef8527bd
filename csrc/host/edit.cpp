#include "edit.h"

#include <cmath>

#include "../message.h"
#include "span_reader.h"

namespace prelayer::host {
namespace {

bool is_text_from_zero(const Span& span) {
  bool text = !span.raw && span.shape.width >= span.stop - span.start;
  for (int axis = 0; axis < span.num_dims; ++axis) text &= span.base[axis] == 0 && span.shape.column_step[axis] == 1;
  return text;
}

Axes shifted(const Span& span, int64_t k, int32_t count) {
  Axes axes{};
  for (int axis = 0; axis < span.num_dims; ++axis) {
    const int64_t position = span.at(k, axis).as_int() + count;
    PRELAYER_REQUIRE(position <= INT32_MAX, "num_tokens is ", count, ", so position ", position,
                     " would overflow int32");
    axes[axis] = static_cast<int32_t>(position);
  }
  return axes;
}

Axes truncated(const Span& span, int64_t k) {
  Axes axes{};
  for (int axis = 0; axis < span.num_dims; ++axis) axes[axis] = static_cast<int32_t>(span.at(k, axis).as_float());
  return axes;
}

// Where the span's steps, taken from its truncated token `first`, stop giving its truncated values: a float32
// sum just under a whole number rounds up to it sooner or later.
int64_t truncated_run_end(const Span& span, int64_t first, int64_t last) {
  const Axes base = truncated(span, first);
  for (int64_t k = first + 1; k < last; ++k) {
    const Axes values = truncated(span, k);
    for (int axis = 0; axis < span.num_dims; ++axis) {
      if (values[axis] != base[axis] + span.at(k, axis).offset - span.at(first, axis).offset) return k;
    }
  }
  return last;
}

}  // namespace

SpanWriter shift(const SpanList& spans, int num_dims, int32_t count) {
  SpanWriter writer(num_dims);
  if (spans.num_spans == 0 && spans.delta != 0) writer.add_grid(count, {}, text_shape());
  for_each_span(spans, num_dims, 0, spans.end, [&](const Span& span, int64_t, int64_t length) {
    if (span.start == 0) {
      const bool joins = is_text_from_zero(span);
      writer.add_grid(static_cast<int32_t>(count + (joins ? length : 0)), {}, text_shape());
      if (joins) return;
    }
    if (span.raw) {
      for (int64_t k = 0; k < length; ++k) writer.add_raw_token(shifted(span, k, count));
      return;
    }
    span.for_each_extreme([&](int64_t k) { shifted(span, k, count); });
    writer.add_grid(static_cast<int32_t>(length), shifted(span, 0, count), span.shape);
  });
  return writer;
}

SpanWriter truncate(const SpanList& spans, int num_dims, int32_t num_tokens, int32_t delta) {
  const auto is_text = [&](int64_t index) {
    bool text = true;
    spans.visit(index, num_dims, [&](int, Position p) { text &= static_cast<int64_t>(p.as_float()) == index + delta; });
    return text;
  };
  int32_t end = num_tokens;
  while (end > 0 && is_text(end - 1)) --end;

  SpanWriter writer(num_dims);
  const auto write = [&writer](const Span& span, int64_t k, int64_t last) {
    if (span.raw) {
      for (; k < last; ++k) writer.add_raw_token(truncated(span, k));
      return;
    }
    const int64_t width = span.shape.width;
    for (int64_t next; k < last; k = next) {
      // A piece that starts inside a row has to end with that row.
      next = truncated_run_end(span, k, k % width == 0 ? last : std::min(last, (k / width + 1) * width));
      writer.add_grid(static_cast<int32_t>(next - k), truncated(span, k), span.shape);
    }
  };
  for_each_span(spans, num_dims, 0, end, write);
  Span text{0, end, {}, text_shape(), nullptr, num_dims, true};
  text.base.fill(spans.delta);
  write(text, spans.end, end);
  return writer;
}

std::optional<float> first_fraction(const SpanList& spans, int num_dims, int64_t num_tokens) {
  std::optional<float> found;
  for (int64_t index = 0; index < num_tokens && !found; ++index) {
    spans.visit(index, num_dims, [&](int, Position p) {
      if (!found && p.as_float() != std::trunc(p.as_float())) found = p.as_float();
    });
  }
  return found;
}

}  // namespace prelayer::host
