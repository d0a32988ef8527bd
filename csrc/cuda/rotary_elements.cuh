// The rotation and the cache write for any size, alignment and strides. A block has a token, and a warp a head.
#pragma once

#include <cmath>

#include "../rotary.h"
#include "overlap.cuh"
#include "packs.cuh"

namespace prelayer::cuda {

constexpr int kElementWarps = 4;
constexpr int kElementThreads = kElementWarps * kWarp;

__device__ __forceinline__ Token token_of(const Rotation& r, uint32_t number) {
  return {number / r.num_tokens, number % r.num_tokens};
}

__device__ __forceinline__ float weight_of(const Rotation& r, const Operand& operand, int channel) {
  return r.norm_offset + load_float(operand.norm + channel * operand.norm_stride, operand.norm_dtype);
}

// A token's angles in shared memory: cos and sin of the first members, then of the second.
class ElementAngles {
 public:
  __device__ __forceinline__ ElementAngles(const Rotation& r, float* shared) : r_(r), rows_(shared) {}

  static PRELAYER_INLINE int num_floats(const Rotation& r) { return 4 * r.num_pairs; }

  // Called by the whole block.
  __device__ __forceinline__ void find(Token token) const {
    for (int i = threadIdx.x; i < r_.num_pairs << r_.two_angles; i += blockDim.x) {
      const int member = i >= r_.num_pairs, pair = i - member * r_.num_pairs;
      const int32_t axis = r_.axis(member, pair);
      const bool known = axis >= 0 && axis < r_.num_dims;
      const CosSin turn = cos_sin(known ? r_.position(token.batch, token.index, axis) * r_.frequency(pair) : NAN);
      cos(member)[pair] = turn.cos * r_.scale, sin(r_.sine_row(member))[pair] = turn.sin * r_.sine_scale();
    }
    __syncthreads();
  }

  // One member of a rotated pair.
  __device__ __forceinline__ float turned(int pair, int member, float first, float second) const {
    if (member == 0) return fmaf(first, cos(0)[pair], -__fmul_rn(second, sin(0)[pair]));
    return fmaf(second, cos(r_.two_angles)[pair], __fmul_rn(first, sin(r_.two_angles)[pair]));
  }

 private:
  __device__ __forceinline__ float* cos(int member) const { return rows_ + 2 * member * r_.num_pairs; }
  __device__ __forceinline__ float* sin(int member) const { return cos(member) + r_.num_pairs; }

  const Rotation& r_;
  float* rows_;
};

__device__ __forceinline__ float sum_over_warp(float value) {
  for (int distance = 1; distance < kWarp; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Shared memory has the angles, and a head for each warp.
inline size_t element_kernel_bytes(const Rotation& r) {
  return (ElementAngles::num_floats(r) + kElementWarps * r.head_dim) * sizeof(float);
}

template <typename T>
__global__ void __launch_bounds__(kElementThreads) element_kernel(const __grid_constant__ Rotation r) {
  extern __shared__ __align__(16) float shared[];
  const Token token = token_of(r, blockIdx.x);
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const ElementAngles angles(r, shared);
  float* x = shared + ElementAngles::num_floats(r) + warp * r.head_dim;
  wait_for_inputs();
  angles.find(token);

  for (int n = warp; n < r.q.num_heads + r.k.num_heads; n += kElementWarps) {
    const Operand& operand = n < r.q.num_heads ? r.q : r.k;
    const int head = n < r.q.num_heads ? n : n - r.q.num_heads;
    const char* input = operand.in.head(token.batch, token.index, head);
    char* output = operand.out.head(token.batch, token.index, head);
    const auto in = [&](int c) { return *reinterpret_cast<const T*>(input + c * operand.in.channel_stride); };
    const auto out = [&](int c) -> T& { return *reinterpret_cast<T*>(output + c * operand.out.channel_stride); };

    float squares = 0;
    for (int c = lane; c < r.head_dim; c += kWarp) x[c] = in(c), squares += x[c] * x[c];
    const float factor = rsqrtf(sum_over_warp(squares) / r.head_dim + r.eps);
    for (int c = lane; c < r.head_dim; c += kWarp) {
      if (operand.norm) x[c] *= factor * weight_of(r, operand, c);
      if (c < r.offset || c >= r.offset + 2 * r.num_pairs) out(c) = operand.norm ? static_cast<T>(x[c]) : in(c);
    }
    __syncwarp();
    for (int j = lane; j < r.num_pairs; j += kWarp) {
      const float first = x[r.channel(r.reads_adjacent, j, 0)], second = x[r.channel(r.reads_adjacent, j, 1)];
      for (const int member : {0, 1}) {
        out(r.channel(r.writes_adjacent, j, member)) = angles.turned(j, member, first, second);
      }
    }
    __syncwarp();
  }
}

// It follows a rotation, in a launch of its own. Only tokens that have a slot have a block.
template <typename T>
__global__ void __launch_bounds__(kElementThreads) element_cache_kernel(const __grid_constant__ Rotation r) {
  const Token token = token_of(r, blockIdx.x);
  const CacheWrite& write = r.write;
  wait_for_inputs();
  const int64_t row = write.slots.at(token.batch, token.index);
  if (!write.slots.is_row(row)) return;
  for (int n = threadIdx.x / kWarp; n < 2 * r.k.num_heads; n += kElementWarps) {
    const int head = n / 2, width = n % 2 ? write.v_dim : r.head_dim;
    const Heads& heads = n % 2 ? write.v : r.k.out;
    const Cache& cache = n % 2 ? write.v_cache : write.k_cache;
    const float scale = cache.scale(head);
    for (int c = threadIdx.x % kWarp; c < width; c += kWarp) {
      const T x = *reinterpret_cast<const T*>(heads.head(token.batch, token.index, head) + c * heads.channel_stride);
      char* to = cache.head(row, head) + c * cache.channel_stride;
      if (is_float8(write.dtype)) {
        const auto kind = write.dtype == DType::kFloat8E4M3 ? __NV_E4M3 : __NV_E5M2;
        *to = __nv_cvt_float_to_fp8(static_cast<float>(x) / scale, __NV_SATFINITE, kind);
      } else {
        *reinterpret_cast<T*>(to) = x;
      }
    }
  }
}

}  // namespace prelayer::cuda
