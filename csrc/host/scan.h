// Finds the prompts in a batch, and the runs of media tokens or of embeddings in a prompt.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "../tables.h"

namespace prelayer::host {

// (start, stop) of neighbouring tokens in the flattened batch. A mask with holes cuts a prompt into several.
using Pieces = std::vector<std::pair<int64_t, int64_t>>;

// (row, number of tokens, pieces)
using Sequence = std::tuple<int64_t, int64_t, Pieces>;

// (value, index of the first token in its prompt, length)
using Run = std::tuple<int64_t, int64_t, int64_t>;

// `mask` is [rows, length], or null for all ones. Zeros are padding. A prompt ends with its row, where the
// mask's number changes, and at each of the ascending `boundaries`, which count real tokens.
std::vector<Sequence> find_sequences(const int64_t* mask, int64_t rows, int64_t length,
                                     const std::vector<int64_t>& boundaries);

// The longest runs of one value, for the values in `wanted`; with none given, for every value but 0.
std::vector<Run> find_runs(const int64_t* values, const Pieces& pieces, const std::vector<int64_t>* wanted);

// A span for each run of zeros in `mask`, which has a byte for each of the `count` rows at address `rows`.
std::vector<RowSpan> unmasked_spans(const uint8_t* mask, int32_t count, uintptr_t rows, int64_t row_stride);

}  // namespace prelayer::host
