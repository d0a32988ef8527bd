// A block rotates heads of one token. It asks for q and k first, and works out each sine once, into shared
// memory, while they arrive.
#include <algorithm>
#include <bit>

#include "../rotary.h"
#include "floats.cuh"
#include "overlap.cuh"

namespace prelayer::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kHeadsPerThread = 2;
// Up to this many tokens, more threads with a head each finish sooner.
constexpr uint32_t kFewTokens = 128;
// Up to this many, a norm finishes sooner with warps to spare.
constexpr uint32_t kVeryFewTokens = 32;
constexpr int kSpareWarps = 2;
// An output of this size cannot stay in L2.
constexpr int64_t kStreamingBytes = 32 << 20;

// Rows of `pitch` floats in shared memory: cos and sin of the first members, then of the second.
struct Angles {
  float* data;
  int32_t pitch;

  __device__ float* cos(int member) const { return data + 2 * member * pitch; }
  __device__ float* sin(int member) const { return cos(member) + pitch; }
};

struct Token {
  uint32_t batch;
  uint32_t index;

  __device__ explicit Token(const Rotation& r)
      : batch(r.num_batches == 1 ? 0 : blockIdx.x / r.num_tokens), index(blockIdx.x - batch * r.num_tokens) {}
};

// The first warps do it, or the last. A barrier must follow.
template <bool kLastWarps = false>
__device__ __forceinline__ void fill_angles(const Rotation& r, Token token, Angles angles) {
  const int lane = threadIdx.x % kWarp, count = r.num_pairs << r.two_angles;
  const int start = kLastWarps ? blockDim.x - kWarp - (threadIdx.x - lane) : threadIdx.x - lane;
  for (int first = start; first < count; first += blockDim.x) {
    const int i = min(first + lane, count - 1), member = i >= r.num_pairs, pair = i - member * r.num_pairs;
    const int32_t axis = r.axis(member, pair);
    const float frequency = r.frequency(pair);
    // Lanes fetch all the axes and pass them round, so that the position need not wait for `axis`.
    const float position =
        __shfl_sync(kAllLanes, r.position(token.batch, token.index, min(lane, r.num_dims - 1)), axis);
    const CosSin turn = cos_sin(axis >= 0 && axis < r.num_dims ? position * frequency : NAN);
    if (first + lane < count) {
      angles.cos(member)[pair] = turn.cos * r.scale;
      angles.sin(r.sine_row(member))[pair] = turn.sin * r.sine_scale();
    }
  }
}

__device__ __forceinline__ float sum_over(int num_lanes, float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < num_lanes) value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

template <int kCount>
__device__ __forceinline__ void load_floats(const float* from, float* to) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) widen<float>(*reinterpret_cast<const uint4*>(from + i), to + i);
}

// One over the root mean square of a head, of which each of `num_lanes` holds two vectors.
template <typename T>
__device__ __forceinline__ float norm_factor(const Rotation& r, const uint4* vectors, int num_lanes) {
  float x[2 * kPerVector<T>], squares = 0;
  widen<T>(vectors[0], x), widen<T>(vectors[1], x + kPerVector<T>);
#pragma unroll
  for (const float value : x) squares += value * value;
  return rsqrtf(__fdividef(sum_over(num_lanes, squares), r.head_dim) + r.eps);
}

struct Plan {
  int32_t lane_bits;
  int32_t heads_per_thread;
  bool streaming;
};

// Copies the norm weights of q, then of k, to shared memory. `thread` counts from the end that finds no angles.
__device__ __forceinline__ void stage_norms(const Rotation& r, int thread, int num_vectors, uint4* staged) {
  for (int i = thread; i < 2 * num_vectors; i += blockDim.x) {
    const char* weights = i < num_vectors ? r.q.norm : r.k.norm;
    if (weights) staged[i] = reinterpret_cast<const uint4*>(weights)[i < num_vectors ? i : i - num_vectors];
  }
}

// The usual case: everything is whole, aligned 16-byte vectors. 2^lane_bits lanes share a head, two vectors
// each. The first of them hold the pairs; the others, if there is work on them, the channels that do not turn.
// With kSpare, the last warps have no heads: they find the angles while the others work out the norm.
template <typename T, bool kNorm, bool kSpare, bool kReadsAdjacent, bool kWritesAdjacent>
__global__ void __launch_bounds__(kThreads, 8) vector_kernel(const Plan plan, const __grid_constant__ Rotation r) {
  constexpr int V = kPerVector<T>;
  extern __shared__ __align__(16) float shared[];
  const int lane_bits = plan.lane_bits;
  const Token token(r);
  const int lane = threadIdx.x & ((1 << lane_bits) - 1);
  const int turning = r.num_pairs / V, skipped = r.offset / V, num_vectors = r.head_dim / V;
  const bool turns = lane < turning;
  int from[2], to[2];  // vectors of the head; num_vectors or more for none
#pragma unroll
  for (int v = 0; v < 2; ++v) {
    const int halves = skipped + lane + v * turning, adjacent = skipped + 2 * lane + v;
    const int still = 2 * (lane - turning) + v;
    const int other = !kNorm && r.in_place ? num_vectors : still < skipped ? still : still + 2 * turning;
    from[v] = !turns ? other : kReadsAdjacent ? adjacent : halves;
    to[v] = !turns ? other : kWritesAdjacent ? adjacent : halves;
  }

  constexpr int kHeads = kSpare ? 1 : kHeadsPerThread;
  const int head_threads = blockDim.x - kSpare * kSpareWarps * kWarp, heads_per_pass = head_threads >> lane_bits;
  const bool has_heads = !kSpare || threadIdx.x < head_threads;
  const int first_head = blockIdx.y * plan.heads_per_thread * heads_per_pass + (threadIdx.x >> lane_bits);
  uint4 vectors[kHeads][2] = {};
  uint4* outputs[kHeads];
  wait_for_inputs();
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h > 0 && h >= plan.heads_per_thread) break;
    const int n = first_head + h * heads_per_pass;
    const bool is_q = n < r.q.num_heads;
    const Operand& operand = is_q ? r.q : r.k;
    const int head = is_q ? n : n - r.q.num_heads;
    const auto* input = reinterpret_cast<const uint4*>(operand.in.head(token.batch, token.index, head));
    const bool exists = has_heads && head < operand.num_heads;
    outputs[h] = exists ? reinterpret_cast<uint4*>(operand.out.head(token.batch, token.index, head)) : nullptr;
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      if (exists && from[v] < num_vectors) vectors[h][v] = input[from[v]];
    }
  }
  const Angles angles{shared, r.num_pairs};
  auto* norms = reinterpret_cast<uint4*>(shared + 4 * r.num_pairs);
  if constexpr (kNorm) stage_norms(r, kSpare ? threadIdx.x : blockDim.x - 1 - threadIdx.x, num_vectors, norms);
  fill_angles<kSpare>(r, token, angles);
  const float early_factor = kSpare && has_heads ? norm_factor<T>(r, vectors[0], 1 << lane_bits) : 0;
  __syncthreads();  // also keeps every store behind every load
  if (!has_heads) return;

#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h > 0 && h >= plan.heads_per_thread) break;
    float x[2 * V];
    widen<T>(vectors[h][0], x), widen<T>(vectors[h][1], x + V);
    bool changed = turns;
    if constexpr (kNorm) {
      const float factor = kSpare ? early_factor : norm_factor<T>(r, vectors[h], 1 << lane_bits);
      const bool is_q = first_head + h * heads_per_pass < r.q.num_heads;
      const bool normed = (is_q ? r.q.norm : r.k.norm) != nullptr;
      changed |= normed;
#pragma unroll
      for (int v = 0; v < 2; ++v) {
        if (!normed || from[v] >= num_vectors) continue;
        float w[V];
        widen<T>(norms[from[v] + (is_q ? 0 : num_vectors)], w);
#pragma unroll
        for (int i = 0; i < V; ++i) x[v * V + i] *= factor * (r.norm_offset + w[i]);
      }
    }
    float y[2 * V];
#pragma unroll
    for (int i = 0; i < 2 * V; ++i) y[i] = x[i];
    if (turns) {
      float cos[V], sin[V];
#pragma unroll
      for (int member = 0; member < 2; ++member) {
        if (member == 0 || r.two_angles) {
          load_floats<V>(angles.cos(member) + lane * V, cos), load_floats<V>(angles.sin(member) + lane * V, sin);
        }
#pragma unroll
        for (int i = 0; i < V; ++i) {
          const float first = x[kReadsAdjacent ? 2 * i : i], second = x[kReadsAdjacent ? 2 * i + 1 : V + i];
          y[kWritesAdjacent ? 2 * i + member : member * V + i] =
              member == 0 ? first * cos[i] - second * sin[i] : second * cos[i] + first * sin[i];
        }
      }
    }
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      if (outputs[h] == nullptr || to[v] >= num_vectors) continue;
      const uint4 result = changed ? narrow<T>(y + v * V) : vectors[h][v];
      store_vector(outputs[h], to[v], result, plan.streaming);
    }
  }
}

__device__ __forceinline__ float load_float(const char* address, DType dtype) {
  if (dtype == DType::kFloat32) return *reinterpret_cast<const float*>(address);
  if (dtype == DType::kFloat16) return *reinterpret_cast<const __half*>(address);
  return *reinterpret_cast<const __nv_bfloat16*>(address);
}

// Any size, alignment and strides: a warp takes a head through shared memory, element by element.
template <typename T>
__global__ void __launch_bounds__(kThreads) element_kernel(const __grid_constant__ Rotation r) {
  extern __shared__ __align__(16) float shared[];
  const Token token(r);
  const Angles angles{shared, r.num_pairs};
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  float* x = shared + 4 * r.num_pairs + warp * r.head_dim;
  wait_for_inputs();
  fill_angles(r, token, angles);
  __syncthreads();

  for (int n = warp; n < r.q.num_heads + r.k.num_heads; n += kThreads / kWarp) {
    const Operand& operand = n < r.q.num_heads ? r.q : r.k;
    const int head = n < r.q.num_heads ? n : n - r.q.num_heads;
    const char* input = operand.in.head(token.batch, token.index, head);
    char* output = operand.out.head(token.batch, token.index, head);
    const auto in = [&](int c) { return *reinterpret_cast<const T*>(input + c * operand.in.channel_stride); };
    const auto out = [&](int c) -> T& { return *reinterpret_cast<T*>(output + c * operand.out.channel_stride); };

    float squares = 0;
    for (int c = lane; c < r.head_dim; c += kWarp) x[c] = in(c), squares += x[c] * x[c];
    const float factor = rsqrtf(sum_over(kWarp, squares) / r.head_dim + r.eps);
    for (int c = lane; c < r.head_dim; c += kWarp) {
      if (operand.norm)
        x[c] *= factor * (r.norm_offset + load_float(operand.norm + c * operand.norm_stride, operand.norm_dtype));
      if (c < r.offset || c >= r.offset + 2 * r.num_pairs) out(c) = operand.norm ? static_cast<T>(x[c]) : in(c);
    }
    __syncwarp();
    for (int j = lane; j < r.num_pairs; j += kWarp) {
      const auto channel = [&](bool adjacent, int member) {
        return r.offset + (adjacent ? 2 * j + member : j + member * r.num_pairs);
      };
      const float first = x[channel(r.reads_adjacent, 0)], second = x[channel(r.reads_adjacent, 1)];
      out(channel(r.writes_adjacent, 0)) = first * angles.cos(0)[j] - second * angles.sin(0)[j];
      out(channel(r.writes_adjacent, 1)) = second * angles.cos(r.two_angles)[j] + first * angles.sin(r.two_angles)[j];
    }
    __syncwarp();
  }
}

bool has_vector_heads(const Operand& operand, DType dtype) {
  const int size = element_size(dtype);
  const auto fits = [size](const Heads& h) {
    const int64_t bits = reinterpret_cast<intptr_t>(h.data) | h.batch_stride | h.token_stride | h.head_stride;
    return h.channel_stride == size && bits % 16 == 0;
  };
  const bool norm_fits = operand.norm == nullptr || (operand.norm_dtype == dtype && operand.norm_stride == size &&
                                                     reinterpret_cast<uintptr_t>(operand.norm) % 16 == 0);
  return operand.num_heads == 0 || (fits(operand.in) && fits(operand.out) && norm_fits);
}

template <typename T>
cudaError_t launch(const Rotation& r, cudaStream_t stream) {
  constexpr int V = kPerVector<T>;
  const uint32_t num_tokens = r.num_batches * r.num_tokens, num_heads = r.q.num_heads + r.k.num_heads;
  const size_t angle_bytes = 4 * r.num_pairs * sizeof(float);
  const bool norm = r.q.norm || r.k.norm;
  const uint32_t lanes = std::bit_ceil<uint32_t>(ceil_div(norm || !r.in_place ? r.head_dim : 2 * r.num_pairs, 2 * V));
  if ((r.head_dim | r.num_pairs | r.offset) % V != 0 || lanes > kWarp || !has_vector_heads(r.q, r.dtype) ||
      !has_vector_heads(r.k, r.dtype)) {
    const size_t bytes = angle_bytes + kThreads / kWarp * r.head_dim * sizeof(float);
    return launch_overlapped<element_kernel<T>>(num_tokens, kThreads, bytes, stream, r);
  }
  const int64_t head_bytes = r.head_dim * sizeof(T);
  const Plan plan{std::countr_zero(lanes), num_tokens <= kFewTokens ? 1 : kHeadsPerThread,
                  int64_t{num_tokens} * num_heads * head_bytes >= kStreamingBytes};
  const size_t shared_bytes = angle_bytes + (norm ? 2 * head_bytes : 0);
  const int spare_warps = norm && num_tokens <= kVeryFewTokens ? kSpareWarps : 0;
  const int64_t warps = ceil_div(ceil_div(num_heads, plan.heads_per_thread) * lanes, kWarp);
  const uint32_t groups = ceil_div(warps, kThreads / kWarp - spare_warps);
  const uint32_t threads = (ceil_div(warps, groups) + spare_warps) * kWarp;
  return with_flag(r.reads_adjacent, [&](auto reads) {
    return with_flag(r.writes_adjacent, [&](auto writes) {
      constexpr bool kReads = decltype(reads)::value, kWrites = decltype(writes)::value;
      const auto run = [&]<auto kernel>() {
        return launch_overlapped<kernel>({num_tokens, groups}, threads, shared_bytes, stream, plan, r);
      };
      if (spare_warps) return run.template operator()<vector_kernel<T, true, true, kReads, kWrites>>();
      if (norm) return run.template operator()<vector_kernel<T, true, false, kReads, kWrites>>();
      return run.template operator()<vector_kernel<T, false, false, kReads, kWrites>>();
    });
  });
}

}  // namespace

Error run(const Rotation& rotation, Stream stream) {
  return with_float_type(rotation.dtype, [&]<typename T>(T) { return launch<T>(rotation, stream); });
}

}  // namespace prelayer::cuda
