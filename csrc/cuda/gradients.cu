// The gradients of a norm and a rotation. Each block walks over tokens, keeps the weights' sums as it goes, and leaves
// them as one part. A second launch adds up the parts.
#include "rotary_elements.cuh"
#include "rotary_planner.h"
#include "rotary_vectors.cuh"

namespace prelayer::cuda {
namespace {

constexpr int kGradientThreads = kBlockThreads + kWarp;  // the most that choose_block picks

struct GradientPlan {
  RotaryPlan back;
  NarrowHeads inputs[2];
  Divisor tokens_per_batch;
  uint32_t num_tokens;  // in all batches
  uint32_t head_dim;
  float* parts;
};

// Threads are laid out as in rotary_plan.h. The results' gradients are spaced as `reads`, and all else as `writes`.
template <typename Tile, bool kAnyPairing>
__global__ void __launch_bounds__(kGradientThreads, 3)
    vector_gradient_kernel(const __grid_constant__ GradientPlan work) {
  using T = Tile::T;
  constexpr int V = Tile::V, kHeads = Tile::kHeads;
  const RotaryPlan& plan = work.back;
  const uint32_t lane = threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
  const bool is_k = row >= plan.first_k_row, turns = lane < plan.turning_lanes;
  const Part& part = plan.parts[is_k];
  const NarrowHeads& input = work.inputs[is_k];
  const uint32_t first_head = (row - part.first_row) * kHeads;
  const int32_t num_heads = lane < part.num_lanes ? part.num_heads - static_cast<int32_t>(first_head) : 0;
  const Spacing reads = plan.lanes[!turns].reads, writes = kAnyPairing ? plan.lanes[!turns].writes : reads;
  const uint32_t from[] = {reads.first + lane * reads.step, reads.first + lane * reads.step + reads.gap};
  const uint32_t to[] = {writes.first + lane * writes.step, writes.first + lane * writes.step + writes.gap};
  const bool normed = (num_heads > 0) & (part.norm != nullptr);
  const bool unzips = kAnyPairing & turns & (plan.reads_adjacent != 0);
  const bool zips = kAnyPairing & turns & (plan.writes_adjacent != 0);
  const bool two_angles = kAnyPairing && plan.num_angles != plan.num_pairs;

  wait_for_inputs();
  float weights[2][V] = {}, sums[2][V] = {};
  if (normed) {
    Weights<T, V> raw_weights;
    raw_weights.load(part, to);
    raw_weights.widen(part, plan.norm_offset, zips, weights);
  }

  for (uint32_t first = blockIdx.x * blockDim.z; first < work.num_tokens; first += gridDim.x * blockDim.z) {
    const auto [batch, token] = work.tokens_per_batch.divide(min(first + threadIdx.z, work.num_tokens - 1));
    const int32_t count = first + threadIdx.z < work.num_tokens ? num_heads : 0;
    Pack<T, V> gradients[kHeads][2] = {}, heads[kHeads][2] = {};  // idle lanes add to the sums
#pragma unroll
    for (int i = 0; i < 2 * kHeads; ++i) {
      const int h = i / 2, v = i % 2;
      if (h < count) gradients[h][v] = Pack<T, V>::load(part.in.head(batch, token, first_head + h) + from[v]);
      if ((h < count) & normed) heads[h][v] = Pack<T, V>::load(input.head(batch, token, first_head + h) + to[v]);
    }
    SharedAngles<V, kAnyPairing, false> angles(plan, {batch, token});
    angles.find(plan);
    angles.wait();

#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      Pack<T, V>(&packs)[2] = gradients[h];
      if (unzips) unzip(packs);
      if (zips) unzip(heads[h]);
      float g[2][V], x[2][V];
      packs[0].widen(g[0]), packs[1].widen(g[1]);
      if (turns) {
        memcpy(x, g, sizeof x);
        turn_pairs(angles, two_angles, x, [&](int member, const float* y) { memcpy(g[member], y, sizeof g[0]); });
      }
      heads[h][0].widen(x[0]), heads[h][1].widen(x[1]);
      const float factor = norm_factor(plan, x, blockDim.x);
      float dot = 0;
#pragma unroll
      for (int i = 0; i < 2 * V; ++i) dot += g[i / V][i % V] * x[i / V][i % V] * weights[i / V][i % V];
      const float pull = sum_over_lanes(dot, blockDim.x) * plan.inverse_head_dim * factor * factor;
      if (h >= count) continue;
      if (normed) {
#pragma unroll
        for (int i = 0; i < 2 * V; ++i) {
          float& value = g[i / V][i % V];
          sums[i / V][i % V] += value * x[i / V][i % V] * factor;
          value = factor * (value * weights[i / V][i % V] - x[i / V][i % V] * pull);
        }
      }
      packs[0] = Pack<T, V>::narrow(g[0]), packs[1] = Pack<T, V>::narrow(g[1]);
      if (zips) zip(packs);
      char* head = part.out.head(batch, token, first_head + h);
      packs[0].store(head + to[0]), packs[1].store(head + to[1]);
    }
    __syncthreads();
  }

  // The angles are done with, so their memory now takes each row's sums: [token, row, channel].
  extern __shared__ __align__(16) float shared[];
  const uint32_t mine = threadIdx.z * blockDim.y + threadIdx.y, num_rows = blockDim.z * blockDim.y;
  if (lane < part.num_lanes) {
#pragma unroll
    for (int i = 0; i < 2 * V; ++i) {
      const uint32_t channel = zips ? to[0] / sizeof(T) + 2 * (i % V) + i / V : to[i / V] / sizeof(T) + i % V;
      shared[mine * work.head_dim + channel] = sums[i / V][i % V];
    }
  }
  __syncthreads();
  float* out = work.parts + (blockIdx.y * gridDim.x + blockIdx.x) * 2 * work.head_dim;
  for (uint32_t channel = mine * blockDim.x + lane; channel < work.head_dim; channel += num_rows * blockDim.x) {
    float of_q = 0, of_k = 0;
    for (uint32_t other = 0; other < num_rows; ++other) {
      const bool other_is_k = blockIdx.y * blockDim.y + other % blockDim.y >= plan.first_k_row;
      (other_is_k ? of_k : of_q) += shared[other * work.head_dim + channel];
    }
    out[channel] = of_q, out[work.head_dim + channel] = of_k;
  }
}

// For any size, alignment and strides. A warp has a head. Shared memory has the angles, and each warp's sums.
template <typename T>
__global__ void __launch_bounds__(kElementThreads) element_gradient_kernel(const __grid_constant__ NormGradients work) {
  extern __shared__ __align__(16) float shared[];
  const Rotation& r = work.r;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, width = 2 * r.head_dim;
  const ElementAngles angles(r, shared);
  float* sums = shared + ElementAngles::num_floats(r);
  for (int i = threadIdx.x; i < kElementWarps * width; i += blockDim.x) sums[i] = 0;
  wait_for_inputs();

  for (uint32_t number = blockIdx.x; number < r.num_batches * r.num_tokens; number += gridDim.x) {
    const Token token = token_of(r, number);
    angles.find(token);
    for (int n = warp; n < r.q.num_heads + r.k.num_heads; n += kElementWarps) {
      const bool is_k = n >= r.q.num_heads;
      const Operand& operand = is_k ? r.k : r.q;
      const auto at = [&](const Heads& heads, int c) -> T& {
        char* head = heads.head(token.batch, token.index, is_k ? n - r.q.num_heads : n);
        return *reinterpret_cast<T*>(head + c * heads.channel_stride);
      };
      const auto turned_back = [&](int c) -> float {
        const int i = c - r.offset;
        if (i < 0 || i >= 2 * r.num_pairs) return at(operand.in, c);
        const int pair = r.writes_adjacent ? i / 2 : i % r.num_pairs;
        const auto member = [&](int which) { return at(operand.in, r.channel(r.reads_adjacent, pair, which)); };
        return angles.turned(pair, r.writes_adjacent ? i % 2 : i / r.num_pairs, member(0), member(1));
      };
      if (operand.norm == nullptr) {
        for (int c = lane; c < r.head_dim; c += kWarp) at(operand.out, c) = turned_back(c);
        continue;
      }
      float squares = 0, dot = 0;
      for (int c = lane; c < r.head_dim; c += kWarp) {
        const float x = at(work.inputs[is_k], c);
        squares += x * x, dot += turned_back(c) * x * weight_of(r, operand, c);
      }
      const float factor = rsqrtf(sum_over_warp(squares) / r.head_dim + r.eps);
      const float pull = sum_over_warp(dot) / r.head_dim * factor * factor;
      for (int c = lane; c < r.head_dim; c += kWarp) {
        const float x = at(work.inputs[is_k], c), g = turned_back(c);
        sums[warp * width + is_k * r.head_dim + c] += g * x * factor;
        at(operand.out, c) = factor * (g * weight_of(r, operand, c) - x * pull);
      }
    }
    __syncthreads();
  }
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    float total = 0;
    for (int other = 0; other < kElementWarps; ++other) total += sums[other * width + i];
    work.parts[blockIdx.x * width + i] = total;
  }
}

// A block has 32 channels of q's weight or of k's, and each of its warps some of the parts.
__global__ void __launch_bounds__(kWarp* kWarp) add_parts_kernel(const __grid_constant__ NormGradients work) {
  __shared__ float totals[kWarp][kWarp + 1];
  const int which = blockIdx.y, head_dim = work.r.head_dim;
  wait_for_inputs();
  if (work.weights[which] == nullptr) return;
  float total = 0;
  if (const int channel = blockIdx.x * kWarp + threadIdx.x; channel < head_dim) {
#pragma unroll 8
    for (int part = threadIdx.y; part < work.num_parts; part += kWarp) {
      total += work.parts[(2 * part + which) * head_dim + channel];
    }
  }
  totals[threadIdx.x][threadIdx.y] = total;
  __syncthreads();
  total = sum_over_warp(totals[threadIdx.y][threadIdx.x]);
  if (const int channel = blockIdx.x * kWarp + threadIdx.y; channel < head_dim && threadIdx.x == 0) {
    const DType dtype = (which ? work.r.k : work.r.q).norm_dtype;
    store_float(work.weights[which] + channel * element_size(dtype), dtype, total);
  }
}

// As many blocks as the GPU holds at once, since a second wave would run on a mostly idle one.
template <auto kernel>
int64_t resident_blocks(dim3 block, size_t bytes) {
  int device = 0, processors = 1, each = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, block.x * block.y * block.z, bytes);
  return std::max(processors * each, 1);
}

// Each launcher lowers `num_parts` to the number that its kernel fills.
template <typename Tile, bool kAnyPairing>
cudaError_t launch_vectors(NormGradients& work, cudaStream_t stream) {
  constexpr auto kernel = vector_gradient_kernel<Tile, kAnyPairing>;
  const Rotation& r = work.r;
  const GradientPlan plan{make_plan<Tile>(r, false),
                          {narrowed(work.inputs[0]), narrowed(work.inputs[1])},
                          Divisor(r.num_tokens),
                          static_cast<uint32_t>(r.num_batches * r.num_tokens),
                          static_cast<uint32_t>(r.head_dim),
                          work.parts};
  const dim3 block = choose_block<Tile>(r, plan.back);
  const size_t bytes = block.z * std::max(2 * plan.back.num_angles, block.y * plan.head_dim) * sizeof(float);
  const int64_t across = ceil_div(plan.back.num_rows, block.y);
  const int64_t wanted = std::min<int64_t>(resident_blocks<kernel>(block, bytes), work.num_parts) / across;
  const dim3 grid(std::clamp<int64_t>(wanted, 1, ceil_div(plan.num_tokens, block.z)), across);
  work.num_parts = grid.x * grid.y;
  return launch_overlapped<kernel>(grid, block, bytes, stream, plan);
}

template <typename T>
cudaError_t launch_parts(NormGradients& work, cudaStream_t stream) {
  constexpr int V = kPerVector<T>;
  const Rotation& r = work.r;
  const bool fits = has_norm(r) && rotates_by_vectors(r, V) && has_vectors(work.inputs[0], sizeof(T), V) &&
                    (r.k.num_heads == 0 || has_vectors(work.inputs[1], sizeof(T), V));
  if (fits && r.q.num_heads + r.k.num_heads <= work.num_parts) {
    return with_flag(has_any_pairing(r),
                     [&](auto any) { return launch_vectors<Tiling<T, V, 2>, decltype(any)::value>(work, stream); });
  }
  work.num_parts = std::min(work.num_parts, r.num_batches * r.num_tokens);
  const size_t bytes = (ElementAngles::num_floats(r) + kElementWarps * 2 * r.head_dim) * sizeof(float);
  return launch_overlapped<element_gradient_kernel<T>>(work.num_parts, kElementThreads, bytes, stream, work);
}

}  // namespace

Error run(const NormGradients& gradients, Stream stream) {
  NormGradients work = gradients;
  const cudaError_t error = with_float_type(work.r.dtype, [&]<typename T>(T) { return launch_parts<T>(work, stream); });
  if (error != cudaSuccess) return error;
  const dim3 grid(ceil_div(work.r.head_dim, kWarp), 2);
  return launch_overlapped<add_parts_kernel>(grid, dim3(kWarp, kWarp), 0, stream, work);
}

}  // namespace prelayer::cuda
