// The cos and sin of a token's pairs, for the kernels that go by vectors. A constructor asks for the inputs, `find`
// works out the values, and after `wait` every thread of the token may `read` its own.
#pragma once

#include <cmath>

#include "overlap.cuh"
#include "packs.cuh"
#include "rotary_plan.h"

namespace prelayer::cuda {

__device__ __forceinline__ Words read_position(const RotaryPlan& plan, Token token, uint32_t axis,
                                               bool at_once = false) {
  const char* address = plan.positions.head(token.batch, token.index, min(axis, plan.num_dims - 1));
  return read_words(address, plan.position_dtype == DType::kInt64, at_once);
}

// A thread's own two pairs, from `first` on, in a warp that has one token.
class OwnAngles {
 public:
  __device__ __forceinline__ OwnAngles(const RotaryPlan& plan, Token token, uint32_t first, bool at_once = false) {
    // Lanes fetch all the axes and pass them round, so that a position need not wait for its pair's axis.
    position_ = read_position(plan, token, threadIdx.x, at_once);
    frequencies_ = Pack<float, 2>::load(plan.frequencies + first, at_once);
    if (plan.num_dims > 1) axes_ = Pack<float, 2>::load(plan.axes + first);
  }

  __device__ __forceinline__ void find(const RotaryPlan& plan) {
    const float mine = position_of(position_, plan.position_dtype), position = threadIdx.x < plan.num_dims ? mine : NAN;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float frequency = bit_cast<float>(frequencies_.words[i]);
      const CosSin turn =
          cos_sin(__shfl_sync(kAllLanes, position, min(axes_.words[i], uint32_t{kWarp - 1})) * frequency);
      rows_[0][i] = turn.cos * plan.scale, rows_[1][i] = turn.sin * plan.sine_scale;
    }
  }

  static __device__ __forceinline__ void wait() { __syncwarp(); }

  __device__ __forceinline__ void read(uint32_t row, float (&values)[2]) const {
    values[0] = rows_[row][0], values[1] = rows_[row][1];
  }

 private:
  Words position_;
  Pack<float, 2> frequencies_;
  Pack<float, 2> axes_{};
  float rows_[2][2];
};

// A token's rows in shared memory: cos and sin of the first members, then of the second. A lane reads half of its V
// values from each half of a row, which avoids bank conflicts.
//
// With kEarly, a thread asks for its first angle's inputs before its heads. A position would have to wait for its
// pair's axis, so neighbouring lanes each ask for one axis, which leaves them all in L1.
template <int V, bool kAnyPairing, bool kEarly>
class SharedAngles {
 public:
  __device__ __forceinline__ SharedAngles(const RotaryPlan& plan, Token token, uint32_t = 0)
      : token_(token), num_pairs_(plan.num_pairs), first_(threadIdx.y * blockDim.x + threadIdx.x) {
    extern __shared__ __align__(16) float shared[];
    rows_ = shared + threadIdx.z * 2 * plan.num_angles;
    if (kEarly && first_ < plan.num_angles) guessed_ = read_position(plan, token, threadIdx.x), read_pair(plan, first_);
  }

  __device__ __forceinline__ void find(const RotaryPlan& plan) {
    PRELAYER_NO_UNROLL
    for (uint32_t i = first_; i < plan.num_angles; i += blockDim.x * blockDim.y) {
      const uint32_t member = member_of(i), pair = i - member * num_pairs_;
      if (!kEarly || i != first_) read_pair(plan, i);
      Words position = guessed_;
      if (!kEarly || axis_ != min(threadIdx.x, plan.num_dims - 1)) position = read_position(plan, token_, axis_);
      const float angle = position_of(position, plan.position_dtype) * (axis_ < plan.num_dims ? frequency_ : NAN);
      const CosSin turn = cos_sin(angle);
      uint32_t place = pair / (V / 2) % 2 * (num_pairs_ / 2) + pair / V * (V / 2) + pair % (V / 2);
      if (kAnyPairing && plan.pairs_within_vectors) place = pair;
      const uint32_t sine_member = kAnyPairing ? member ^ plan.swaps_sines : 0;
      rows_[2 * member * num_pairs_ + place] = turn.cos * plan.scale;
      rows_[(2 * sine_member + 1) * num_pairs_ + place] = turn.sin * plan.sine_scale;
    }
  }

  static __device__ __forceinline__ void wait() { __syncthreads(); }

  __device__ __forceinline__ void read(uint32_t row, float (&values)[V]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* from = rows_ + row * num_pairs_ + half * (num_pairs_ / 2) + threadIdx.x * (V / 2);
      Pack<float, V / 2>::load(from).widen(values + half * (V / 2));
    }
  }

 private:
  __device__ __forceinline__ uint32_t member_of(uint32_t angle) const { return kAnyPairing && angle >= num_pairs_; }

  __device__ __forceinline__ void read_pair(const RotaryPlan& plan, uint32_t angle) {
    axis_ = plan.num_dims > 1 ? plan.axes[angle] : 0;
    frequency_ = plan.frequencies[angle - member_of(angle) * num_pairs_];
  }

  Token token_;
  uint32_t num_pairs_;
  uint32_t first_;
  float* rows_;
  Words guessed_;
  uint32_t axis_ = 0;
  float frequency_ = 0;
};

}  // namespace prelayer::cuda
