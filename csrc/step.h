// What a step does for one token. The CPU and CUDA kernels differ only in how they spread this work.
#pragma once

#include <stdexcept>
#include <vector>

#include "batch.h"

namespace prelayer {

enum class Op { kPrepareInputs, kPreparePositions, kOverlayEmbeds, kDensePositions };

constexpr bool writes_rows(Op op) { return op == Op::kPrepareInputs || op == Op::kOverlayEmbeds; }

// The arguments of any of the ops. Each op leaves the fields that it lacks empty.
struct Step {
  Batch batch;

  Matrix embeds;  // out: [tokens, hidden]
  int32_t hidden = 0;
  Table<RowEntry> row_table;
  bool write_rows = true;

  Indices input_ids;
  Matrix weight;  // holds the ids from vocab_start up to vocab_stop
  int64_t vocab_start = 0;
  int64_t vocab_stop = 0;
  bool sharded = false;  // other ranks hold the remaining ids
  float embed_scale = 1.0f;

  Matrix positions;  // out: [num_dims, tokens]
  int32_t num_dims = 0;
  Table<PositionEntry> position_table;
  Indices prefill_lens;

  Matrix prefill_positions;  // int32 [slots * num_dims, max_model_len]
  int64_t max_model_len = 0;
  Indices prefill_delta;

  PRELAYER_INLINE const char* look_up(int64_t id) const {
    return id >= vocab_start && id < vocab_stop ? weight.row(id - vocab_start) : nullptr;
  }
};

template <Op op>
struct StepOf : Step {};

namespace cpu {

struct BadBatch : std::out_of_range {
  using out_of_range::out_of_range;
  std::vector<int64_t> slots;  // those at fault, ascending
};

// Refuses a table that does not fit, and throws BadBatch.
template <Op op>
void validate(const Step& step);

// Validates the whole batch, and only then writes. No table changes meanwhile.
template <Op op>
void run(const StepOf<op>& step);

}  // namespace cpu

namespace cuda {
template <Op op>
Error run(const StepOf<op>& step, Stream stream);
}

template <Op op>
PRELAYER_INLINE bool tables_usable(const Step& step) {
  bool usable = true;
  if constexpr (writes_rows(op)) usable &= step.row_table.usable();
  if constexpr (op == Op::kPrepareInputs || op == Op::kPreparePositions) usable &= step.position_table.usable();
  return usable;
}

// Where a token's embedding comes from. With no data it is zeros in the fused step, and left alone in
// the overlay.
struct RowSource {
  const char* data = nullptr;
  bool from_weight = false;
  bool is_missing = false;  // it is media whose features are not set
};

// `weight_row` is look_up(id), or null in the overlay. The request's slot is valid.
PRELAYER_INLINE RowSource row_source(const Step& step, const Request& request, int32_t token, const char* weight_row) {
  const RowEntry entry = step.row_table[request.slot];
  const int64_t index = step.batch.index_of(request, token);
  if (index < 0) return {};
  if (const RowSpan span = entry.nearest(index); span.covers(index)) {
    return {step.write_rows ? span.row(index) : nullptr, false, span.data == nullptr};
  }
  return {weight_row, weight_row != nullptr};
}

PRELAYER_INLINE Fault check_text(const Step& step, int64_t index, int64_t delta) {
  const bool overflows = step.positions.dtype == DType::kInt32 && index + delta > INT32_MAX;
  return overflows ? kPositionOverflow : kNoFault;
}

template <typename Visit>
PRELAYER_INLINE void visit_all_axes(const Step& step, Position position, Visit visit) {
  PRELAYER_NO_UNROLL
  for (int axis = 0; axis < step.num_dims; ++axis) visit(axis, position);
}

template <typename Visit>
PRELAYER_INLINE Fault visit_dense(const Step& step, int64_t slot, int64_t index, Visit visit) {
  if (index >= step.prefill_lens[slot]) {
    const int64_t delta = step.prefill_delta[slot];
    if (delta < INT32_MIN || delta > INT32_MAX || check_text(step, index, delta)) return kPositionOverflow;
    visit_all_axes(step, Position{0, index + delta}, visit);
    return kNoFault;
  }
  if (index >= step.max_model_len) return kBadPrefillLen;
  PRELAYER_NO_UNROLL
  for (int axis = 0; axis < step.num_dims; ++axis) {
    const char* value = step.prefill_positions.at(slot * step.num_dims + axis, index);
    visit(axis, Position{*reinterpret_cast<const int32_t*>(value)});
  }
  return kNoFault;
}

template <typename Visit>
PRELAYER_INLINE Fault visit_spans(const Step& step, PositionEntry entry, int64_t slot, int64_t index, Visit visit) {
  if (step.prefill_lens.data != nullptr) {  // behave as the dense table would
    if (index >= step.prefill_lens[slot]) {
      entry.spans.end = 0;
    } else if (index >= step.position_table.header().max_model_len) {
      return kBadPrefillLen;
    } else if (index >= entry.num_tokens) {
      visit_all_axes(step, Position{}, visit);
      return kNoFault;
    }
  }
  if (index >= entry.spans.end && check_text(step, index, entry.spans.delta)) return kPositionOverflow;
  entry.spans.visit(index, step.num_dims, visit);
  return kNoFault;
}

// Checks a token of `request` and, if all is well, calls visit(axis, position) for each of its axes.
template <Op op, typename Visit>
PRELAYER_INLINE Fault visit_token(const Step& step, const Request& request, int32_t token, int64_t id, Visit visit) {
  if (!step.batch.has_slot(request.slot)) return kBadSlot;
  [[maybe_unused]] PositionEntry entry{};
  if constexpr (op == Op::kPrepareInputs || op == Op::kPreparePositions) {
    entry = step.position_table[request.slot];
  }
  const int64_t index = step.batch.index_of(request, token);
  if (index < 0) return kBadIndex;
  if constexpr (op == Op::kPrepareInputs) {
    const bool known = id >= 0 && (step.sharded || id < step.vocab_stop);
    if (!known && !step.row_table[request.slot].nearest(index).covers(index)) return kBadId;
  }
  if constexpr (op == Op::kOverlayEmbeds) {
    return kNoFault;
  } else if constexpr (op == Op::kDensePositions) {
    return visit_dense(step, request.slot, index, visit);
  } else {
    return visit_spans(step, entry, request.slot, index, visit);
  }
}

// Writes the position of `token`, which is padding if `request` is empty.
template <Op op>
PRELAYER_INLINE Fault write_position(const Step& step, const Request& request, int32_t token, int64_t id) {
  const Matrix out = step.positions;
  const auto store = [out, token](int axis, Position p) { store_position(out.at(axis, token), out.dtype, p); };
  const bool owned = request.covers(token);
  const Fault fault = owned ? visit_token<op>(step, request, token, id, store) : kNoFault;
  if (op == Op::kPrepareInputs && (!owned || fault != kNoFault)) visit_all_axes(step, Position{}, store);
  return fault;
}

}  // namespace prelayer
