// Between dense positions, [num_dims, num_tokens] and contiguous, and spans.
#pragma once

#include "span_writer.h"

namespace prelayer::host {

// Lossless, in time linear in num_tokens. T is float, or int64_t with values that fit int32. Trailing
// tokens at index + delta get no span. `delta` is a word as SpanList holds it.
template <typename T>
SpanWriter compress(const T* dense, int num_dims, int32_t num_tokens, int32_t delta);

// Fills `out`, whose axes lie `row_stride` elements apart, with the tokens from `start` up to `stop`.
template <typename T>
void expand(const SpanList& spans, int num_dims, int64_t start, int64_t stop, T* out, int64_t row_stride);

// Whether no token can lead a reader outside the `num_words` words. For spans that come from a file.
bool is_well_formed(const SpanList& spans, int num_dims, int64_t num_words);

// Whether the delta, the stored spans and any text up to `num_tokens` lie within int32. For well-formed spans.
bool is_in_range(const SpanList& spans, int num_dims, int32_t num_tokens);

}  // namespace prelayer::host
