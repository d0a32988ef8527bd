// One launch per step. Its blocks take three roles and never talk to each other:
//
//   | a thread per token: position, faults | a thread per request: offsets | a block per few tokens: rows |
#include <algorithm>

#ifndef TUNE
#define TUNE_THREADS 128
#define TUNE_LOADS 4
#define TUNE_MINB 10
#define TUNE_WARM 0
#define TUNE_BYPASS 0
#define TUNE_COPIERS 128
#endif
inline int tune_bytes = 7168, tune_stream = 0, tune_trust = 1, tune_ballot = 1, tune_skip = 0;
#include "faults.cuh"
#include "launch.h"
#include "rows.cuh"

namespace prelayer::cuda {
namespace {

// Tokens share a block, and one search, only while this many blocks remain to fill the GPU.
constexpr int64_t kMinRowBlocks = 1024;

struct Plan {
  uint32_t first_audit_block;
  uint32_t first_row_block;
  RowPlan rows;
};

template <Op op, typename T, bool kScaled, bool kTrusting = false>
__global__ void __launch_bounds__(kTrusting ? kWarp + TUNE_COPIERS : kThreads, kTrusting ? 4 : TUNE_MINB) step_kernel(const Plan plan, const __grid_constant__ Step step) {
  wait_for_inputs(step);
  if (blockIdx.x >= plan.first_row_block) {
    if constexpr (writes_rows(op)) write_rows<op, T, kScaled, kTrusting>(step, plan.rows, blockIdx.x - plan.first_row_block);
  } else if (kTrusting && threadIdx.x >= kThreads) {
    return;
  } else if (blockIdx.x >= plan.first_audit_block) {
    const int32_t b = (blockIdx.x - plan.first_audit_block) * kThreads + threadIdx.x;
    if (b <= step.batch.num_reqs) audit_request<op>(step, b);
  } else if (const int32_t token = blockIdx.x * kThreads + threadIdx.x; token < step.batch.num_tokens) {
    const int64_t id = op == Op::kPrepareInputs ? step.input_ids[token] : -1;
    const bool usable = tables_usable<op>(step);
    const Request request = step.batch.owner(token);
    const Fault fault = write_position<op>(step, usable ? request : Request{}, token, id);
    if (fault != kNoFault) report<op>(step, fault, request.slot);
  }
}

bool has_vector_rows(const Matrix& matrix, int64_t row_bytes) {
  return matrix.column_stride == element_size(matrix.dtype) &&
         (reinterpret_cast<intptr_t>(matrix.data) | matrix.row_stride | row_bytes) % 16 == 0;
}

RowPlan plan_rows(const Step& step, bool looks_up) {
  const int64_t num_tokens = step.batch.num_tokens;
  const int64_t row_bytes = int64_t{step.hidden} * element_size(step.embeds.dtype);
  RowPlan plan{};
  const int64_t wanted = std::min(tune_bytes / row_bytes, num_tokens / kMinRowBlocks);
  plan.tokens_per_block = std::clamp<int64_t>(wanted, 1, kMaxTokensPerBlock);
  if (has_vector_rows(step.embeds, row_bytes) && (!looks_up || has_vector_rows(step.weight, row_bytes))) {
    plan.row_vectors = row_bytes / 16;
    plan.reciprocal = plan.tokens_per_block == 1 ? 0 : ceil_div(int64_t{1} << 31, plan.row_vectors);
  }
  plan.streaming = tune_stream && num_tokens * row_bytes >= kStreamingBytes;
  plan.ballot = tune_ballot;
  return plan;
}

}  // namespace

template <Op op>
cudaError_t launch_step(const Step& step, cudaStream_t stream) {
  Plan plan{};
  plan.first_audit_block = ceil_div(step.batch.num_tokens, kThreads);
  plan.first_row_block = plan.first_audit_block + ceil_div(step.batch.num_reqs + 1, kThreads);
  if constexpr (writes_rows(op)) {
    plan.rows = plan_rows(step, op == Op::kPrepareInputs);
    const uint32_t blocks = plan.first_row_block + ceil_div(step.batch.num_tokens, plan.rows.tokens_per_block);
#ifdef TUNE
    if (tune_skip == 1) plan.first_audit_block = plan.first_row_block = 0;
    const uint32_t n = tune_skip == 2 ? plan.first_row_block : plan.first_row_block + ceil_div(step.batch.num_tokens, plan.rows.tokens_per_block);
    if (tune_trust && step.batch.num_tokens <= 512 && plan.rows.row_vectors)
      return launch_overlapped<step_kernel<op, __nv_bfloat16, false, true>>(n, kWarp + TUNE_COPIERS, 0, stream, plan, step);
    return launch_overlapped<step_kernel<op, __nv_bfloat16, false>>(n, kThreads, 0, stream, plan, step);
#else
    return with_float_type(step.embeds.dtype, [&]<typename T>(T) {
      if constexpr (op == Op::kPrepareInputs) {
        if (step.batch.num_tokens <= 512 && plan.rows.row_vectors && step.embed_scale == 1.0f) return launch_overlapped<step_kernel<op, T, false, true>>(blocks, kWarp + TUNE_COPIERS, 0, stream, plan, step);
        if (step.embed_scale != 1.0f) {
          return launch_overlapped<step_kernel<op, T, true>>(blocks, kThreads, 0, stream, plan, step);
        }
      }
      return launch_overlapped<step_kernel<op, T, false>>(blocks, kThreads, 0, stream, plan, step);
    });
#endif
  } else {
    return launch_overlapped<step_kernel<op, float, false>>(plan.first_row_block, kThreads, 0, stream, plan, step);
  }
}

template cudaError_t launch_step<Op::kPrepareInputs>(const Step&, cudaStream_t);
#ifndef TUNE
template cudaError_t launch_step<Op::kPreparePositions>(const Step&, cudaStream_t);
template cudaError_t launch_step<Op::kOverlayEmbeds>(const Step&, cudaStream_t);
template cudaError_t launch_step<Op::kDensePositions>(const Step&, cudaStream_t);
#endif

}  // namespace prelayer::cuda
