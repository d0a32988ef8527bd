// One launch per step. Its blocks take three roles and never talk to each other:
//
//   | a thread per token: position, faults | a thread per request: offsets | a warp per piece of a row |
#include "faults.cuh"
#include "launch.h"
#include "rows.cuh"

namespace prelayer::cuda {
namespace {

#ifndef TUNE_THREADS
#define TUNE_THREADS 128
#endif
#ifndef TUNE_LOADS
#define TUNE_LOADS 4
#endif
constexpr int kThreads = TUNE_THREADS;

struct Plan {
  uint32_t first_audit_block;
  uint32_t first_row_block;
  uint32_t pieces_per_row;
  bool aligned;
};

template <Op op, typename T, int kLoads>
__global__ void __launch_bounds__(kThreads) step_kernel(const __grid_constant__ Step step, const Plan plan) {
  const uint32_t num_tokens = step.batch.num_tokens;
  if (blockIdx.x >= plan.first_row_block) {
    if constexpr (writes_rows(op)) {
      const uint32_t warp = (blockIdx.x - plan.first_row_block) * (kThreads / kWarp) + threadIdx.x / kWarp;
      const uint32_t token = warp / plan.pieces_per_row, piece = warp % plan.pieces_per_row;
      if (token < num_tokens) write_piece<op, T, kLoads>(step, token, piece, plan.aligned);
    }
  } else if (blockIdx.x >= plan.first_audit_block) {
    const uint32_t b = (blockIdx.x - plan.first_audit_block) * kThreads + threadIdx.x;
    if (b <= step.batch.num_reqs) audit_request<op>(step, b);
  } else if (const uint32_t token = blockIdx.x * kThreads + threadIdx.x; token < num_tokens) {
    const int64_t id = op == Op::kPrepareInputs ? step.input_ids[token] : -1;
    const bool usable = tables_usable<op>(step);
    const Request request = step.batch.owner(token);
    const Fault fault = write_position<op>(step, usable ? request : Request{}, token, id);
    if (fault != kNoFault) report<op>(step, fault, request.slot);
  }
}

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

bool has_vector_rows(const Matrix& matrix, int64_t row_bytes) {
  return matrix.column_stride == element_size(matrix.dtype) &&
         (reinterpret_cast<intptr_t>(matrix.data) | matrix.row_stride | row_bytes) % 16 == 0;
}

template <Op op, typename T, int kLoads>
cudaError_t launch(const Step& step, cudaStream_t stream) {
  const int64_t row_bytes = int64_t{step.hidden} * sizeof(T);
  Plan plan{};
  plan.first_audit_block = ceil_div(step.batch.num_tokens, kThreads);
  plan.first_row_block = plan.first_audit_block + ceil_div(int64_t{step.batch.num_reqs} + 1, kThreads);
  plan.pieces_per_row = ceil_div(row_bytes, 16 * kLoads * kWarp);
  plan.aligned =
      has_vector_rows(step.embeds, row_bytes) && (op != Op::kPrepareInputs || has_vector_rows(step.weight, row_bytes));
  const int64_t row_warps = int64_t{step.batch.num_tokens} * plan.pieces_per_row;
  if (row_warps > INT32_MAX) return cudaErrorInvalidConfiguration;
  const uint32_t blocks = plan.first_row_block + ceil_div(row_warps, kThreads / kWarp);
  step_kernel<op, T, kLoads><<<blocks, kThreads, 0, stream>>>(step, plan);
  return cudaGetLastError();
}

}  // namespace

template <Op op>
cudaError_t launch_step(const Step& step, cudaStream_t stream) {
  if constexpr (writes_rows(op)) {
    if (step.embeds.dtype == DType::kFloat16) return launch<op, __half, TUNE_LOADS>(step, stream);
    if (step.embeds.dtype == DType::kBFloat16) return launch<op, __nv_bfloat16, TUNE_LOADS>(step, stream);
  }
  return launch<op, float, TUNE_LOADS>(step, stream);
}

template cudaError_t launch_step<Op::kPrepareInputs>(const Step&, cudaStream_t);
template cudaError_t launch_step<Op::kPreparePositions>(const Step&, cudaStream_t);
template cudaError_t launch_step<Op::kOverlayEmbeds>(const Step&, cudaStream_t);
template cudaError_t launch_step<Op::kDensePositions>(const Step&, cudaStream_t);

}  // namespace prelayer::cuda
