// One launch per step. Its blocks take three roles and never talk to each other:
//
//   | a thread per token: position, faults | a thread per request: offsets | a block per few tokens: rows |
#include <algorithm>

#include "faults.cuh"
#include "rows.cuh"

namespace prelayer::cuda {
namespace {

// Tokens share a block, and one search, only while this many blocks remain to fill the GPU.
constexpr int64_t kMinRowBlocks = 1024;
constexpr int64_t kBytesPerBlock = 7168;
// Up to this size, a step takes as long as its chain of dependent loads.
constexpr int32_t kMaxTrustingTokens = 512;

struct Plan {
  uint32_t first_audit_block;
  uint32_t first_row_block;
  RowPlan rows;
};

template <bool kTrusting>
constexpr int kBlockSize = kTrusting ? kWarp + kThreads : kThreads;

template <Op op, typename T, bool kScaled, bool kTrusting>
__global__ void __launch_bounds__(kBlockSize<kTrusting>, kTrusting ? 4 : 12)
    step_kernel(const Plan plan, const __grid_constant__ Step step) {
  wait_for_inputs();
  if (blockIdx.x >= plan.first_row_block) {
    if constexpr (writes_rows(op))
      write_rows<op, T, kScaled, kTrusting>(step, plan.rows, blockIdx.x - plan.first_row_block);
  } else if (kTrusting && threadIdx.x >= kThreads) {
    return;
  } else if (blockIdx.x >= plan.first_audit_block) {
    const int32_t b = (blockIdx.x - plan.first_audit_block) * kThreads + threadIdx.x;
    if (b <= step.batch.num_reqs) audit_request<op>(step, b);
  } else if (const int32_t token = blockIdx.x * kThreads + threadIdx.x; token < step.batch.num_tokens) {
    int64_t id = -1;
    Request request;
    if (step.batch.num_reqs > 0) {
      // With no branch between them, these loads wait together.
      if constexpr (op == Op::kPrepareInputs) id = step.input_ids[token];
      const int32_t b = step.batch.guess(token);
      const Request likely = step.batch[b];
      const bool usable = tables_usable<op>(step);
      request = step.batch.owner(token, b, likely);
      if (!usable) request = {};
    }
    const Fault fault = write_position<op>(step, request, token, id);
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
  const int64_t wanted = std::min(kBytesPerBlock / row_bytes, num_tokens / kMinRowBlocks);
  plan.tokens_per_block = std::clamp<int64_t>(wanted, 1, kMaxTokensPerBlock);
  if (has_vector_rows(step.embeds, row_bytes) && (!looks_up || has_vector_rows(step.weight, row_bytes))) {
    plan.row_vectors = row_bytes / 16;
    plan.reciprocal = plan.tokens_per_block == 1 ? 0 : ceil_div(int64_t{1} << 31, plan.row_vectors);
  }
  return plan;
}

template <Op op, typename T, bool kScaled = false, bool kTrusting = false>
cudaError_t launch(uint32_t blocks, const Plan& plan, const Step& step, cudaStream_t stream) {
  return launch_overlapped<step_kernel<op, T, kScaled, kTrusting>>(blocks, kBlockSize<kTrusting>, 0, stream, plan,
                                                                   step);
}

}  // namespace

template <Op op>
Error run(const StepOf<op>& step, Stream stream) {
  Plan plan{};
  plan.first_audit_block = ceil_div(step.batch.num_tokens, kThreads);
  plan.first_row_block = plan.first_audit_block + ceil_div(step.batch.num_reqs + 1, kThreads);
  if constexpr (writes_rows(op)) {
    plan.rows = plan_rows(step, op == Op::kPrepareInputs);
    const uint32_t blocks = plan.first_row_block + ceil_div(step.batch.num_tokens, plan.rows.tokens_per_block);
    return with_float_type(step.embeds.dtype, [&]<typename T>(T) {
      if constexpr (op == Op::kPrepareInputs) {
        const bool trusting = step.batch.num_tokens <= kMaxTrustingTokens && plan.rows.row_vectors != 0;
        return with_flag(step.embed_scale != 1.0f, [&](auto scaled) {
          return with_flag(trusting, [&](auto trusts) {
            return launch<op, T, decltype(scaled)::value, decltype(trusts)::value>(blocks, plan, step, stream);
          });
        });
      } else {
        return launch<op, T>(blocks, plan, step, stream);
      }
    });
  } else {
    return launch<op, float>(plan.first_row_block, plan, step, stream);
  }
}

template Error run(const StepOf<Op::kPrepareInputs>&, Stream);
template Error run(const StepOf<Op::kPreparePositions>&, Stream);
template Error run(const StepOf<Op::kOverlayEmbeds>&, Stream);
template Error run(const StepOf<Op::kDensePositions>&, Stream);

}  // namespace prelayer::cuda
