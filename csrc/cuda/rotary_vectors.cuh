// The rotation and the cache write, by vectors. rotary_plan.h shows what a thread holds.
//
// A thread asks for its heads first. While they arrive, a token's threads work out each of its sines once, into shared
// memory. With very few tokens only the wait counts, so there each thread finds its own.
#pragma once

#include "rotary_angles.cuh"

namespace prelayer::cuda {

constexpr int kMaxRotaryThreads = 256;

// How a kernel shares out the work: a vector has V channels, and a thread kHeads heads. With kIsSmall, all its
// blocks are on the GPU at once, so the time of one counts, and not the throughput.
template <typename Element, int kVector, int kHeadsPerThread, bool kIsSmall = false>
struct Tiling {
  using T = Element;
  static constexpr int V = kVector;
  static constexpr int kHeads = kHeadsPerThread;
  static constexpr bool kOwnAngles = V == 2;
  static constexpr bool kSmall = kIsSmall;
};

// A lane's norm weights, as floats or as T.
template <typename T, int V>
class Weights {
 public:
  // `at` is in bytes of T, as for the head itself.
  __device__ __forceinline__ void load(const Part& part, const uint32_t (&at)[2]) {
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      if (is_narrow(part)) {
        const auto pack = Pack<T, V>::load(part.norm + at[v]);
        memcpy(floats_[v].words, pack.words, sizeof pack);
      } else {
        floats_[v] = Pack<float, V>::load(part.norm + at[v] * (sizeof(float) / sizeof(T)));
      }
    }
  }

  __device__ __forceinline__ void widen(const Part& part, float offset, bool unzips, float (&out)[2][V]) {
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      Pack<T, V> pack;
      memcpy(pack.words, floats_[v].words, sizeof pack);
      if (is_narrow(part)) pack.widen(out[v]), floats_[v] = Pack<float, V>::narrow(out[v]);
    }
    if (unzips) unzip(floats_);
#pragma unroll
    for (int i = 0; i < 2 * V; ++i) out[i / V][i % V] = offset + bit_cast<float>(floats_[i / V].words[i % V]);
  }

 private:
  static __device__ __forceinline__ bool is_narrow(const Part& part) { return sizeof(T) == 2 && !part.norm_is_float; }

  Pack<float, V> floats_[2];
};

// `num_lanes` is a power of two.
__device__ __forceinline__ float sum_over_lanes(float sum, uint32_t num_lanes) {
#pragma unroll
  for (uint32_t distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= 8 && distance >= num_lanes) break;
    const float other = __shfl_xor_sync(kAllLanes, sum, distance);
    if (distance < num_lanes) sum += other;
  }
  return sum;
}

// One over the root mean square of a head. The sum is one tree for every V, so that a token's result does not depend
// on how many others there are.
template <int V>
__device__ __forceinline__ float norm_factor(const RotaryPlan& plan, const float (&x)[2][V], uint32_t num_lanes) {
  float sums[V / 2];
#pragma unroll
  for (int i = 0; i < V; i += 2) {
    const float first = fmaf(x[0][i + 1], x[0][i + 1], __fmul_rn(x[0][i], x[0][i]));
    sums[i / 2] = fmaf(x[1][i + 1], x[1][i + 1], fmaf(x[1][i], x[1][i], first));
  }
  float sum = sums[0];
  if constexpr (V >= 4) sum += sums[1];
  if constexpr (V == 8) sum += sums[2] + sums[3];
  return rsqrtf(fmaf(sum_over_lanes(sum, num_lanes), plan.inverse_head_dim, plan.eps));
}

// Turns x, the first and the second members, and calls take(member, values) for each. The roundings are spelled out,
// to be alike in every kernel.
template <int V, typename Angles, typename Take>
__device__ __forceinline__ void turn_pairs(const Angles& angles, bool two_angles, const float (&x)[2][V], Take take) {
  float cos[V], sin[V], y[V];
  angles.read(0, cos), angles.read(1, sin);
#pragma unroll
  for (int i = 0; i < V; ++i) y[i] = fmaf(x[0][i], cos[i], -__fmul_rn(x[1][i], sin[i]));
  take(0, y);
  if (two_angles) angles.read(2, cos), angles.read(3, sin);
#pragma unroll
  for (int i = 0; i < V; ++i) y[i] = fmaf(x[1][i], cos[i], __fmul_rn(x[0][i], sin[i]));
  take(1, y);
}

// Without kAnyPairing, pairs are halves with one angle. With kNorm, blockDim.x is a power of two. A norm alone gains
// from more blocks with fewer registers; with a cache, it loses.
template <typename Tile, bool kAnyPairing, bool kNorm, bool kCache>
__global__ void __launch_bounds__(kMaxRotaryThreads, kNorm && !kCache ? 3 : 1)
    vector_kernel(const __grid_constant__ RotaryPlan plan) {
  using T = Tile::T;
  constexpr int V = Tile::V, kHeads = Tile::kHeads;
  constexpr bool kOwnAngles = Tile::kOwnAngles;

  const uint32_t lane = threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
  const uint32_t wanted = kOwnAngles ? blockIdx.x : blockIdx.x * blockDim.z + threadIdx.z;
  const uint32_t token = kOwnAngles ? wanted : min(wanted, plan.num_tokens - 1);
  const bool is_q = row < plan.first_k_row, is_v = kCache & (row >= plan.first_v_row);
  const bool turns = (lane < plan.turning_lanes) & !is_v;
  const Part& part = plan.parts[!is_q + is_v];
  const Lanes& lanes = plan.lanes[!turns + is_v];
  const uint32_t first_head = (row - part.first_row) * kHeads;
  const int32_t heads_left = part.num_heads - first_head;
  const int32_t count = (token == wanted) & (lane < part.num_lanes) ? heads_left : 0;
  const Spacing reads = lanes.reads, writes = kAnyPairing ? lanes.writes : reads;
  const uint32_t from[] = {reads.first + lane * reads.step, reads.first + lane * reads.step + reads.gap};
  const uint32_t to[] = {writes.first + lane * writes.step, writes.first + lane * writes.step + writes.gap};
  const NarrowHeads &in = part.in, &out = kCache ? part.in : part.out;
  const char* input = in.head(blockIdx.z, token, first_head);
  char* output = out.head(blockIdx.z, token, first_head);
  const bool normed = kNorm & (count > 0) & (part.norm != nullptr);
  const bool unzips = kAnyPairing & turns & (plan.reads_adjacent != 0);
  const bool zips = kAnyPairing & turns & (plan.writes_adjacent != 0);

  wait_for_inputs(input + from[0]);
  std::conditional_t<kOwnAngles, OwnAngles, SharedAngles<V, kAnyPairing, Tile::kSmall>> angles(
      plan, {blockIdx.z, token}, turns ? 2 * lane : 0);
  Pack<T, V> heads[kHeads][2];
  if constexpr (kNorm) memset(heads, 0, sizeof heads);  // idle lanes add to the sum
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    const char* head = input + uint64_t{in.head_stride} * h;
    if (h < count) heads[h][0] = Pack<T, V>::load(head + from[0]), heads[h][1] = Pack<T, V>::load(head + from[1]);
  }
  Weights<T, V> raw_weights;
  if (normed) raw_weights.load(part, from);
  Words slot;  // -1
  float scales[kHeads];
  if (kCache & !is_q & (token < plan.slots.count)) {
    slot = plan.slots.read(blockIdx.z, token);
    if (is_float8(plan.cache_dtype)) {
#pragma unroll
      for (int h = 0; h < kHeads; ++h)
        scales[h] = part.cache.scale(min(first_head + h, static_cast<uint32_t>(part.num_heads - 1)));
    }
  }
  angles.find(plan);
  // The wait also keeps the stores to a head behind all its loads. A single head's norm need not stand behind it.
  constexpr bool kWaitsLate = kNorm && kHeads == 1;
  if constexpr (!kWaitsLate) angles.wait();

  float weights[2][V];
  if (normed) raw_weights.widen(part, plan.norm_offset, unzips, weights);
  const bool two_angles = kAnyPairing && !kOwnAngles && plan.num_angles != plan.num_pairs;
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (!kNorm && h >= count) break;
    Pack<T, V>(&packs)[2] = heads[h];
    if (unzips) unzip(packs);
    float x[2][V];
    packs[0].widen(x[0]), packs[1].widen(x[1]);
    if constexpr (kNorm) {
      const float factor = norm_factor(plan, x, kOwnAngles ? kWarp : blockDim.x);
      if (normed) {
#pragma unroll
        for (int i = 0; i < 2 * V; ++i) x[i / V][i % V] = __fmul_rn(x[i / V][i % V], factor * weights[i / V][i % V]);
      }
    }
    if constexpr (kWaitsLate) angles.wait();
    if (turns) {
      turn_pairs(angles, two_angles, x, [&](int member, const float* y) { packs[member] = Pack<T, V>::narrow(y); });
      if (zips) zip(packs);
    } else if (normed) {
      packs[0] = Pack<T, V>::narrow(x[0]), packs[1] = Pack<T, V>::narrow(x[1]);
    }
    if ((h < count) & (!kCache | turns | normed)) {
      char* head = output + uint64_t{out.head_stride} * h;
      packs[0].store(head + to[0]), packs[1].store(head + to[1]);
    }
  }

  const int64_t cache_row = slot.integer(plan.slots.values.wide);
  if (!kCache || is_q || count <= 0 || !plan.slots.is_row(cache_row)) return;
  char* head = part.cache.head(cache_row, first_head);
#pragma unroll
  for (int h = 0; h < kHeads && h < count; ++h, head += part.cache.head_stride) {
    if (is_float8(plan.cache_dtype)) {
      const Float8Scale scale(scales[h]);
      scale.store(heads[h], plan.cache_dtype, head + to[0] / sizeof(T), head + to[1] / sizeof(T));
    } else {
      heads[h][0].store(head + to[0]), heads[h][1].store(head + to[1]);
    }
  }
}

}  // namespace prelayer::cuda
