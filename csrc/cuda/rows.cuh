// A block writes the embedding rows of a few consecutive tokens. Its first warp finds their sources; then all
// copy, as if the rows were one array.
#pragma once

#include "faults.cuh"
#include "overlap.cuh"
#include "packs.cuh"

namespace prelayer::cuda {

constexpr int kThreads = 128;
constexpr int kLoads = 4;  // in flight at once, for each thread
constexpr int kMaxTokensPerBlock = kWarp;

struct RowPlan {
  int32_t tokens_per_block;
  uint32_t row_vectors;  // 0 unless rows of embeds and of the weight are whole, aligned 16-byte vectors
  uint32_t reciprocal;   // 2^31 / row_vectors rounded up, or 0 with one token to a block
};

// The last request that starts at or before `token`, found 32 ways at a time by a whole warp.
__device__ __forceinline__ int32_t search_requests(const Batch& batch, int32_t token) {
  int32_t first = 0;
  for (uint32_t count = batch.num_reqs; count > 1;) {
    const uint32_t gap = (count + kWarp - 1) / kWarp, probe = threadIdx.x % kWarp * gap;
    const bool passed = probe == 0 || (probe < count && batch.query_start_loc[first + probe] <= token);
    const uint32_t skipped = (__popc(__ballot_sync(kAllLanes, passed)) - 1) * gap;
    first += skipped;
    count = min(gap, count - skipped);
  }
  return first;
}

// Called by a whole warp, whose tokens start at `first`.
template <Op op>
__device__ __forceinline__ RowSource find_source(const Step& step, int32_t first, int32_t token) {
  const Batch& batch = step.batch;
  if (batch.num_reqs == 0) return {};
  // With no branch between them, these loads wait together.
  const int64_t id = op == Op::kPrepareInputs ? step.input_ids[token] : -1;
  int32_t b = batch.guess(token);
  Request request = batch[b];
  const bool usable = tables_usable<op>(step);
  if (const bool missed = !request.covers(token); __any_sync(kAllLanes, missed)) {
    const int32_t found = search_requests(batch, first);
    if (missed) request = batch[b = found];
  }
  request = batch.owner(token, b, request);
  if (!usable || !batch.has_slot(request.slot)) return {};
  const RowSource source = row_source(step, request, token, step.look_up(id));
  // Here the span is at hand. The thread that checks all else of a token would have to wait for it.
  if (op == Op::kPrepareInputs && source.is_missing) report<op>(step, kMissingRow, request.slot);
  return source;
}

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
  bit_cast<Pack<T, kPerVector<T>>>(vector).widen(values);
#pragma unroll
  for (float& value : values) value *= scale;
  return bit_cast<uint4>(Pack<T, kPerVector<T>>::narrow(values));
}

__device__ __forceinline__ uint4 load_vector(const char* row, uint32_t i) {
  const uint4* address = reinterpret_cast<const uint4*>(row) + i;
  __builtin_assume(__isGlobal(address));
  return *address;
}

__device__ __forceinline__ void store_vector(char* row, uint32_t i, uint4 vector) {
  reinterpret_cast<uint4*>(row)[i] = vector;
}

template <Op op, typename T, bool kScaled>
__device__ __forceinline__ void copy_rows(const Step& step, const RowPlan& plan, int32_t first, int32_t count,
                                          const RowSource* sources) {
  const uint32_t total = count * plan.row_vectors;
  char* out = step.embeds.row(first);
  for (uint32_t start = threadIdx.x; start < total; start += kLoads * kThreads) {
    uint4 vectors[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const uint32_t i = start + k * kThreads, row = __umulhi(2 * i, plan.reciprocal);
      const char* from = i < total ? sources[row].data : nullptr;
      vectors[k] = from ? load_vector(from, i - row * plan.row_vectors) : uint4{};
    }
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const uint32_t i = start + k * kThreads, row = __umulhi(2 * i, plan.reciprocal);
      if (i >= total || (op == Op::kOverlayEmbeds && sources[row].data == nullptr)) continue;
      if (kScaled && sources[row].from_weight) vectors[k] = scale_vector<T>(vectors[k], step.embed_scale);
      store_vector(out + row * step.embeds.row_stride, i - row * plan.row_vectors, vectors[k]);
    }
  }
}

// A small step waits on latency, and is mostly decoding. So all warps but the first copy the id's row at once, and
// the block starts again if that was the wrong one.
template <typename T, bool kScaled>
__device__ __forceinline__ void copy_on_trust(const Step& step, const RowPlan& plan, int32_t token, const char* row) {
  char* out = step.embeds.row(token);
#pragma unroll 1
  for (uint32_t start = threadIdx.x - kWarp; start < plan.row_vectors; start += kLoads * kThreads) {
    uint4 vectors[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      if (start + k * kThreads < plan.row_vectors) vectors[k] = load_vector(row, start + k * kThreads);
    }
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      if (start + k * kThreads >= plan.row_vectors) continue;
      store_vector(out, start + k * kThreads, kScaled ? scale_vector<T>(vectors[k], step.embed_scale) : vectors[k]);
    }
  }
}

// With kTrusting, a block has one token, whole vectors, and a warp more than kThreads.
template <Op op, typename T, bool kScaled, bool kTrusting>
__device__ __forceinline__ void write_rows(const Step& step, const RowPlan& plan, int32_t block) {
  __shared__ __align__(16) char storage[kMaxTokensPerBlock * sizeof(RowSource)];
  auto* sources = reinterpret_cast<RowSource*>(storage);
  const int32_t first = kTrusting ? block : block * plan.tokens_per_block;
  const int32_t count = kTrusting ? 1 : min(plan.tokens_per_block, step.batch.num_tokens - first);
  RowSource mine;
  if (threadIdx.x < kWarp) {
    const int32_t token = first + min(static_cast<int32_t>(threadIdx.x), count - 1);
    sources[threadIdx.x] = mine = find_source<op>(step, first, token);
  } else if constexpr (kTrusting) {
    if (const char* row = step.look_up(step.input_ids[first])) copy_on_trust<T, kScaled>(step, plan, first, row);
  }
  const bool unaligned = __syncthreads_or(reinterpret_cast<uintptr_t>(mine.data) % 16 != 0);
  if (kTrusting && (sources[0].from_weight || threadIdx.x >= kThreads)) return;
  if (unaligned || plan.row_vectors == 0) return copy_elements<op, T>(step, first, count, sources);
  copy_rows<op, T, kScaled>(step, plan, first, count, sources);
}

}  // namespace prelayer::cuda
