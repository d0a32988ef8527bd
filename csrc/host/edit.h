// Makes new spans from old ones, with no dense table between.
#pragma once

#include <optional>

#include "span_writer.h"

namespace prelayer::host {

// Whole-number spans behind `count` text tokens, every axis moved by `count`. The delta stays as it is.
SpanWriter shift(const SpanList& spans, int num_dims, int32_t count);

// The first `num_tokens` of fractional spans, each value cut to a whole one. `delta` is the new delta.
SpanWriter truncate(const SpanList& spans, int num_dims, int32_t num_tokens, int32_t delta);

// The first value that is not whole among the first `num_tokens` of fractional spans.
std::optional<float> first_fraction(const SpanList& spans, int num_dims, int64_t num_tokens);

}  // namespace prelayer::host
