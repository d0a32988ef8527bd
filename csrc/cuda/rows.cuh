// One warp writes one piece of a token's embedding row.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../step.h"

namespace prelayer::cuda {

constexpr int kWarp = 32;

// Rows are read once. Keeping them out of L1 leaves the batch and the tables there for later warps.
__device__ __forceinline__ uint4 load_once(const uint4* address) {
  uint4 v;
#if TUNE_LOAD == 0
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
#elif TUNE_LOAD == 1
  v = __ldcs(address);
#else
  v = __ldg(address);
#endif
  return v;
}

template <typename T>
__device__ __forceinline__ T scaled(T value, float scale) {
  return static_cast<T>(static_cast<float>(value) * scale);
}

template <typename T>
__device__ __forceinline__ uint4 scaled_vector(uint4 vector, float scale) {
  struct Elements {
    T at[16 / sizeof(T)];
  };
  auto elements = bit_cast<Elements>(vector);
#pragma unroll
  for (T& element : elements.at) element = scaled(element, scale);
  return bit_cast<uint4>(elements);
}

// A lane's share of a piece: kLoads 16-byte vectors, a warp's width apart, all in flight at once.
template <int kLoads>
struct Share {
  int32_t first;
  int32_t row_vectors;
  uint4 vectors[kLoads];

  __device__ __forceinline__ void load(const char* row) {
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const int32_t i = first + k * kWarp;
      if (i < row_vectors) vectors[k] = row ? load_once(reinterpret_cast<const uint4*>(row) + i) : uint4{};
    }
  }

  __device__ __forceinline__ void store(char* row) const {
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const int32_t i = first + k * kWarp;
#if TUNE_STORE == 1
      if (i < row_vectors) __stcs(reinterpret_cast<uint4*>(row) + i, vectors[k]);
#else
      if (i < row_vectors) reinterpret_cast<uint4*>(row)[i] = vectors[k];
#endif
    }
  }
};

// The same piece element by element, for odd sizes, unaligned rows and strided columns.
template <typename T, int kLoads>
__device__ __forceinline__ void copy_elements(const Step& step, int32_t token, int32_t piece, RowSource source) {
  constexpr int kPerLane = kLoads * 16 / sizeof(T), kInFlight = 4;
  const int64_t stride = source.from_weight ? step.weight.column_stride : sizeof(T);
  const bool scale = source.from_weight && step.embed_scale != 1.0f;
  const int32_t first = piece * kPerLane * kWarp + threadIdx.x % kWarp;
  const int32_t stop = min(first + kPerLane * kWarp, step.hidden);
#pragma unroll 1
  for (int32_t column = first; column < stop; column += kInFlight * kWarp) {
    T values[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int32_t i = column + k * kWarp;
      if (source.data && i < stop) values[k] = __ldg(reinterpret_cast<const T*>(source.data + i * stride));
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int32_t i = column + k * kWarp;
      const T value = scale ? scaled(values[k], step.embed_scale) : values[k];
      if (i < stop) *reinterpret_cast<T*>(step.embeds.at(token, i)) = value;
    }
  }
}

// `aligned`: rows of embeds and of the weight are whole, aligned 16-byte vectors. Row spans may not be.
template <Op op, typename T, int kLoads>
__device__ __forceinline__ void write_piece(const Step& step, int32_t token, int32_t piece, bool aligned) {
  const int64_t id = op == Op::kPrepareInputs ? step.input_ids[token] : -1;
  const bool usable = tables_usable<op>(step);
  const Request request = step.batch.owner(token);
  const char* weight_row = op == Op::kPrepareInputs ? step.look_up(id) : nullptr;

  Share<kLoads> share;
  share.first = piece * kLoads * kWarp + threadIdx.x % kWarp;
  share.row_vectors = step.hidden / (16 / sizeof(T));
  // A one-token request is nearly always decoding: fetch its row while its entry is on the way.
  const bool early = aligned && weight_row != nullptr && request.stop - request.start == 1;
  if (early) share.load(weight_row);

  RowSource source;
  if (usable && step.batch.has_slot(request.slot)) source = row_source(step, request, token, weight_row);
  if (op == Op::kOverlayEmbeds && source.data == nullptr) return;
  if (!aligned || reinterpret_cast<uintptr_t>(source.data) % 16 != 0) {
    return copy_elements<T, kLoads>(step, token, piece, source);
  }
  if (!(early && source.from_weight)) share.load(source.data);
  if (source.from_weight && step.embed_scale != 1.0f) {
#pragma unroll
    for (uint4& vector : share.vectors) vector = scaled_vector<T>(vector, step.embed_scale);
  }
  share.store(step.embeds.row(token));
}

}  // namespace prelayer::cuda
