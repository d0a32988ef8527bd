// QK-norm, rotation and cache write for the commonest head: 128 channels, all rotary, in halves. It gives the bits of
// vector_kernel. A thread runs only a few hundred instructions, so it pays to know the head at compile time.
//
//   blockIdx.y    row     | rows of q | rows of k | rows of v |    a row is a few neighbouring heads
//   threadIdx.y   token   a warp, which waits for no other
//   threadIdx.x           | group 0 | group 1 | ...                a group holds a head, two vectors to a lane
#pragma once

#include "rotary_planner.h"
#include "rotary_vectors.cuh"

namespace prelayer::cuda {

constexpr int kCommonHead = 128;
// So that the rows of q, k and v fit gridDim.y.
constexpr int kMaxWarpHeads = 65535 / 3;

inline bool has_common_heads(const Rotation& r) {
  return r.head_dim == kCommonHead && 2 * r.num_pairs == kCommonHead && !has_any_pairing(r);
}

// For a rotation that fits vectors of 16 bytes.
inline bool fits_warps(const Rotation& r, bool caches) {
  const auto fits = [&r](const Operand& x) {
    return x.num_heads == 0 || (x.norm && x.norm_dtype == r.dtype && x.num_heads <= kMaxWarpHeads);
  };
  return has_common_heads(r) && fits(r.q) && fits(r.k) && (!caches || r.write.v_dim == kCommonHead);
}

template <typename Element, int kVector, int kHeadsPerThread>
struct WarpTiling {
  using T = Element;
  static constexpr int V = kVector;
  static constexpr int kLanes = kCommonHead / (2 * V);
  static constexpr int kGroups = kWarp / kLanes;
  static constexpr int kEach = kHeadsPerThread;
  static constexpr int kHeads = kGroups * kEach;  // of a row
  static constexpr bool kOwnAngles = true;
};

// A lane works out two of its V angles, and takes the rest from the same lane of the other groups.
template <typename Tile>
class GroupAngles {
 public:
  __device__ __forceinline__ GroupAngles(const OwnAngles& own, uint32_t lane) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float two[2];
      own.read(row, two);
#pragma unroll
      for (int i = 0; i < Tile::V; ++i) {
        rows_[row][i] =
            Tile::kGroups == 1 ? two[i % 2] : __shfl_sync(kAllLanes, two[i % 2], i / 2 * Tile::kLanes + lane);
      }
    }
  }

  __device__ __forceinline__ void read(uint32_t row, float (&values)[Tile::V]) const {
    memcpy(values, rows_[row], sizeof values);
  }

 private:
  float rows_[2][Tile::V];
};

template <typename Tile, bool kCache, bool kFloat8>
__global__ void __launch_bounds__(kBlockThreads) warp_kernel(const __grid_constant__ RotaryPlan plan) {
  using T = Tile::T;
  using Vector = Pack<T, Tile::V>;
  constexpr int V = Tile::V, kEach = Tile::kEach, kHalf = kCommonHead / 2 * sizeof(T);

  const uint32_t group = threadIdx.x / Tile::kLanes, lane = threadIdx.x % Tile::kLanes, at = lane * sizeof(Vector);
  const Token token{blockIdx.z, blockIdx.x * blockDim.y + threadIdx.y};
  if (token.index >= plan.num_tokens) return;
  const bool is_q = blockIdx.y < plan.first_k_row, is_v = kCache && blockIdx.y >= plan.first_v_row;
  const Part& part = plan.parts[!is_q + is_v];
  const uint32_t first_head = (blockIdx.y - part.first_row) * Tile::kHeads + group, last_head = part.num_heads - 1;
  const auto head = [&](int h) { return first_head + h * Tile::kGroups; };
  const bool has_slot = kCache && !is_q && token.index < plan.slots.count;

  Vector heads[kEach][2], raw_weights[2];
  const auto load_weights = [&] {
    for (const int v : {0, 1}) raw_weights[v] = Vector::load(part.norm + at + v * kHalf, true);
  };

  // The most work waits for the position, so it is loaded first. Without a cache, the compiler would then wait for it
  // before it loaded the weights, so there they go ahead.
  wait_for_inputs();
  if (!kCache) load_weights();
  OwnAngles own(plan, token, lane * V + 2 * group, true);
  Words slot;
  if constexpr (kCache) {
    const Slots& slots = plan.slots;
    slot = read_words(slots.address(token.batch, min(token.index, slots.count - 1)), slots.values.wide, true);
    if (!is_v) load_weights();
  }
  float scales[kEach];
#pragma unroll
  for (int h = 0; h < kEach; ++h) {  // a thread with no head reads the last, which needs no branch
    const char* from = part.in.head(token.batch, token.index, min(head(h), last_head)) + at;
    heads[h][0] = Vector::load(from), heads[h][1] = Vector::load(from + kHalf);
    if (kFloat8) scales[h] = part.cache.scale(min(head(h), last_head));
  }

  if (!is_v) {
    own.find(plan);
    const GroupAngles<Tile> angles(own, lane);
    float weights[2][V];
    raw_weights[0].widen(weights[0]), raw_weights[1].widen(weights[1]);
#pragma unroll
    for (int h = 0; h < kEach; ++h) {
      float x[2][V];
      heads[h][0].widen(x[0]), heads[h][1].widen(x[1]);
      const float factor = norm_factor(plan, x, Tile::kLanes);
#pragma unroll
      for (int i = 0; i < 2 * V; ++i) {
        x[i / V][i % V] = __fmul_rn(x[i / V][i % V], factor * (plan.norm_offset + weights[i / V][i % V]));
      }
      turn_pairs(angles, false, x, [&](int member, const float* y) { heads[h][member] = Vector::narrow(y); });
    }
#pragma unroll
    for (int h = 0; h < kEach; ++h) {
      char* to = (kCache ? part.in : part.out).head(token.batch, token.index, head(h)) + at;
      if (head(h) <= last_head) heads[h][0].store(to), heads[h][1].store(to + kHalf);
    }
  }

  const int64_t row = slot.integer(plan.slots.values.wide);
  if (!has_slot || !plan.slots.is_row(row)) return;
  char* to = part.cache.head(row, first_head) + (kFloat8 ? at / sizeof(T) : at);
#pragma unroll
  for (int h = 0; h < kEach && head(h) <= last_head; ++h, to += Tile::kGroups * part.cache.head_stride) {
    if constexpr (kFloat8) {
      Float8Scale(scales[h]).store(heads[h], plan.cache_dtype, to, to + kHalf / sizeof(T));
    } else {
      heads[h][0].store(to), heads[h][1].store(to + kHalf);
    }
  }
}

template <typename Tile, bool kCache>
cudaError_t launch_warp_kernel(const Rotation& r, cudaStream_t stream) {
  const RotaryPlan plan = make_plan<Tile>(r, kCache);
  const dim3 block(kWarp, std::min(kBlockThreads / kWarp, plan.num_tokens));
  const dim3 grid(ceil_div(r.num_tokens, block.y), plan.num_rows, r.num_batches);
  return with_flag(is_float8(r.write.dtype), [&](auto float8) {
    return launch_overlapped<warp_kernel<Tile, kCache, kCache&& decltype(float8)::value>>(grid, block, 0, stream, plan);
  });
}

// `heads` counts those of all tokens. The more there are, the more of them should share a warp's sines.
template <typename T, bool kCache>
cudaError_t launch_warps(const Rotation& r, int64_t heads, cudaStream_t stream) {
  if (heads <= 256) return launch_warp_kernel<WarpTiling<T, 2, 1>, kCache>(r, stream);
  if constexpr (kCache) {
    if (heads > 8192) return launch_warp_kernel<WarpTiling<T, 8, 2>, true>(r, stream);
  }
  return launch_warp_kernel<WarpTiling<T, 4, 2>, kCache>(r, stream);
}

}  // namespace prelayer::cuda
