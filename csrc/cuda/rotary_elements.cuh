// The rotation and the cache write for any size, alignment and strides. A block has a token, and a warp a head.
#pragma once

#include <cmath>

#include "../rotary.h"
#include "overlap.cuh"
#include "packs.cuh"

namespace prelayer::cuda {

constexpr int kElementWarps = 4;
constexpr int kElementThreads = kElementWarps * kWarp;

struct Token {
  uint32_t batch;
  uint32_t index;
};

__device__ __forceinline__ Token token_of_block(const Rotation& r) {
  return {blockIdx.x / r.num_tokens, blockIdx.x % r.num_tokens};
}

__device__ __forceinline__ float load_float(const char* address, DType dtype) {
  if (dtype == DType::kFloat32) return *reinterpret_cast<const float*>(address);
  if (dtype == DType::kFloat16) return *reinterpret_cast<const __half*>(address);
  return *reinterpret_cast<const __nv_bfloat16*>(address);
}

// Shared memory has cos and sin of the first members, the same of the second, and a head for each warp.
inline size_t element_kernel_bytes(const Rotation& r) {
  return (4 * r.num_pairs + kElementWarps * r.head_dim) * sizeof(float);
}

template <typename T>
__global__ void __launch_bounds__(kElementThreads) element_kernel(const __grid_constant__ Rotation r) {
  extern __shared__ __align__(16) float shared[];
  const Token token = token_of_block(r);
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const auto cos = [&](int member) { return shared + 2 * member * r.num_pairs; };
  const auto sin = [&](int member) { return cos(member) + r.num_pairs; };
  float* x = shared + 4 * r.num_pairs + warp * r.head_dim;
  wait_for_inputs();
  for (int i = threadIdx.x; i < r.num_pairs << r.two_angles; i += blockDim.x) {
    const int member = i >= r.num_pairs, pair = i - member * r.num_pairs;
    const int32_t axis = r.axis(member, pair);
    const bool known = axis >= 0 && axis < r.num_dims;
    const CosSin turn = cos_sin(known ? r.position(token.batch, token.index, axis) * r.frequency(pair) : NAN);
    cos(member)[pair] = turn.cos * r.scale, sin(r.sine_row(member))[pair] = turn.sin * r.sine_scale();
  }
  __syncthreads();

  for (int n = warp; n < r.q.num_heads + r.k.num_heads; n += kElementWarps) {
    const Operand& operand = n < r.q.num_heads ? r.q : r.k;
    const int head = n < r.q.num_heads ? n : n - r.q.num_heads;
    const char* input = operand.in.head(token.batch, token.index, head);
    char* output = operand.out.head(token.batch, token.index, head);
    const auto in = [&](int c) { return *reinterpret_cast<const T*>(input + c * operand.in.channel_stride); };
    const auto out = [&](int c) -> T& { return *reinterpret_cast<T*>(output + c * operand.out.channel_stride); };

    float squares = 0;
    for (int c = lane; c < r.head_dim; c += kWarp) x[c] = in(c), squares += x[c] * x[c];
    for (int distance = 1; distance < kWarp; distance *= 2) squares += __shfl_xor_sync(kAllLanes, squares, distance);
    const float factor = rsqrtf(squares / r.head_dim + r.eps);
    for (int c = lane; c < r.head_dim; c += kWarp) {
      if (operand.norm) {
        x[c] *= factor * (r.norm_offset + load_float(operand.norm + c * operand.norm_stride, operand.norm_dtype));
      }
      if (c < r.offset || c >= r.offset + 2 * r.num_pairs) out(c) = operand.norm ? static_cast<T>(x[c]) : in(c);
    }
    __syncwarp();
    for (int j = lane; j < r.num_pairs; j += kWarp) {
      const auto channel = [&](bool adjacent, int member) {
        return r.offset + (adjacent ? 2 * j + member : j + member * r.num_pairs);
      };
      const float first = x[channel(r.reads_adjacent, 0)], second = x[channel(r.reads_adjacent, 1)];
      out(channel(r.writes_adjacent, 0)) = fmaf(first, cos(0)[j], -__fmul_rn(second, sin(0)[j]));
      out(channel(r.writes_adjacent, 1)) = fmaf(second, cos(r.two_angles)[j], __fmul_rn(first, sin(r.two_angles)[j]));
    }
    __syncwarp();
  }
}

// It follows a rotation, in a launch of its own. Only tokens that have a slot have a block.
template <typename T>
__global__ void __launch_bounds__(kElementThreads) element_cache_kernel(const __grid_constant__ Rotation r) {
  const Token token = token_of_block(r);
  const CacheWrite& write = r.write;
  wait_for_inputs();
  const int64_t row = write.slots[blockIdx.x];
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
