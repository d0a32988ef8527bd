// A block writes the embedding rows of a few consecutive tokens. One thread for each token finds its source;
// then all copy, as if the rows were one array.
#pragma once

#include "../step.h"
#include "floats.cuh"
#include "overlap.cuh"

namespace prelayer::cuda {

constexpr int kThreads = TUNE_THREADS;
constexpr int kLoads = TUNE_LOADS;  // in flight at once, for each thread
constexpr int kMaxTokensPerBlock = kWarp;

struct RowPlan {
  int32_t tokens_per_block;
  uint32_t row_vectors;  // 0 unless rows of embeds and of the weight are whole, aligned 16-byte vectors
  uint32_t reciprocal;   // 2^31 / row_vectors rounded up, or 0 with one token to a block
  bool streaming;        // the output is too large to stay in L2, so it need not push other data out
  bool prefetch, bulk;
};

// For odd sizes, unaligned rows and strided columns.
template <Op op, typename T>
__device__ __forceinline__ void copy_elements(const Step& step, int32_t first, int32_t count,
                                              const RowSource* sources) {
  for (int32_t token = 0; token < count; ++token) {
    const RowSource source = sources[token];
    if (op == Op::kOverlayEmbeds && source.data == nullptr) continue;
    const int64_t stride = source.from_weight ? step.weight.column_stride : sizeof(T);
    const bool scaled = source.from_weight && step.embed_scale != 1.0f;
    for (int32_t column = threadIdx.x; column < step.hidden; column += kLoads * kThreads) {
      T values[kLoads] = {};
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        const int32_t i = column + k * kThreads;
        if (source.data && i < step.hidden) values[k] = *reinterpret_cast<const T*>(source.data + i * stride);
      }
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        const int32_t i = column + k * kThreads;
        const T value = scaled ? static_cast<T>(static_cast<float>(values[k]) * step.embed_scale) : values[k];
        if (i < step.hidden) *reinterpret_cast<T*>(step.embeds.at(first + token, i)) = value;
      }
    }
  }
}

template <typename T>
__device__ __forceinline__ uint4 scale_vector(uint4 vector, float scale) {
  float values[kPerVector<T>];
  widen<T>(vector, values);
#pragma unroll
  for (float& value : values) value *= scale;
  return narrow<T>(values);
}

__device__ __forceinline__ uint4 load_vector(const char* row, uint32_t i) {
  return __ldca(reinterpret_cast<const uint4*>(row) + i);
}

template <Op op, typename T, bool kScaled>
__device__ __forceinline__ void write_rows(const Step& step, const RowPlan& plan, int32_t block) {
  __shared__ __align__(16) char storage[kMaxTokensPerBlock * sizeof(RowSource)];
  auto* sources = reinterpret_cast<RowSource*>(storage);
  const int32_t first = block * plan.tokens_per_block;
  const int32_t count = min(plan.tokens_per_block, step.batch.num_tokens - first);
  const int32_t token = first + min(static_cast<int32_t>(threadIdx.x), count - 1);
  const int64_t id = op == Op::kPrepareInputs ? step.input_ids[token] : -1;
  if (plan.prefetch && threadIdx.x < step.batch.num_reqs) {
    const Batch& b = step.batch;
    asm volatile("prefetch.global.L1 [%0];" ::"l"(b.query_start_loc.data + threadIdx.x * b.query_start_loc.stride));
    asm volatile("prefetch.global.L1 [%0];" ::"l"(b.idx_mapping.data + threadIdx.x * b.idx_mapping.stride));
  }

  bool usable = false;
  Request request;
  if (threadIdx.x < count) {
    usable = tables_usable<op>(step);
    request = step.batch.owner(token);
  }
  const char* weight_row = op == Op::kPrepareInputs ? step.look_up(id) : nullptr;

  // A small batch waits on latency, and is mostly decoding: fetch the id's row while the entry is on its way.
  uint4 vectors[kLoads];
  const bool early = plan.tokens_per_block == 1 && weight_row != nullptr && !plan.bulk;
#pragma unroll
  for (int k = 0; k < kLoads; ++k) {
    const uint32_t i = threadIdx.x + k * kThreads;
    if (early && i < plan.row_vectors) vectors[k] = load_vector(weight_row, i);
  }

  RowSource mine;
  if (usable && step.batch.has_slot(request.slot)) mine = row_source(step, request, token, weight_row);
#ifdef TUNE
  if (plan.bulk) {
    extern __shared__ __align__(128) char stage[];
    if (threadIdx.x >= count) return;
    const uint32_t bytes = plan.row_vectors * 16, bar = __cvta_generic_to_shared(storage + 8 * threadIdx.x);
    const uint32_t at = __cvta_generic_to_shared(stage) + threadIdx.x * bytes;
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::
            "r"(bar)
        : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(at),
                 "l"(mine.data), "r"(bytes), "r"(bar)
                 : "memory");
    uint32_t done = 0;
    while (!done)
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}"
                   : "=r"(done)
                   : "r"(bar)
                   : "memory");
    if (plan.streaming) {
      uint64_t policy;
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
      asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(
                       step.embeds.row(token)),
                   "r"(at), "r"(bytes), "l"(policy)
                   : "memory");
    } else
      asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(step.embeds.row(token)), "r"(at),
                   "r"(bytes)
                   : "memory");
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
    return;
  }
#endif
  if (threadIdx.x < count) sources[threadIdx.x] = mine;
  if (__syncthreads_or(reinterpret_cast<uintptr_t>(mine.data) % 16 != 0) || plan.row_vectors == 0) {
    return copy_elements<op, T>(step, first, count, sources);
  }

  const uint32_t total = count * plan.row_vectors;
  char* out = step.embeds.row(first);
  bool loaded = early && sources[0].from_weight;
  for (uint32_t start = threadIdx.x; start < total; start += kLoads * kThreads, loaded = false) {
    if (!loaded) {
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        const uint32_t i = start + k * kThreads, row = __umulhi(2 * i, plan.reciprocal);
        const char* from = i < total ? sources[row].data : nullptr;
        vectors[k] = from ? load_vector(from, i - row * plan.row_vectors) : uint4{};
      }
    }
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const uint32_t i = start + k * kThreads, row = __umulhi(2 * i, plan.reciprocal);
      if (i >= total || (op == Op::kOverlayEmbeds && sources[row].data == nullptr)) continue;
      if (kScaled && sources[row].from_weight) vectors[k] = scale_vector<T>(vectors[k], step.embed_scale);
      uint4* to = reinterpret_cast<uint4*>(out + row * step.embeds.row_stride) + (i - row * plan.row_vectors);
      plan.streaming ? __stcs(to, vectors[k]) : __stwb(to, vectors[k]);
    }
  }
}

}  // namespace prelayer::cuda
