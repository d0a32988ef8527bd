// A rotation whose heads are whole, aligned vectors, as its kernel reads it.
//
//   threadIdx.x   lane    holds two vectors of a head. The first lanes hold the pairs, the next the still channels
//   threadIdx.y   row     | rows of q | rows of k | rows of v |    a row is a few neighbouring heads
//   threadIdx.z   token
//
// A thread moves only about 100 bytes, so each instruction before that counts. The host works out all that it can,
// and strides have 32 bits, which makes each term of an address one instruction.
#pragma once

#include "../rotary.h"

namespace prelayer::cuda {

struct NarrowHeads {
  char* data;
  uint32_t batch_stride;
  uint32_t token_stride;
  uint32_t head_stride;

  PRELAYER_INLINE char* head(uint32_t batch, uint32_t token, uint32_t head) const {
    return data + uint64_t{batch} * batch_stride + uint64_t{token} * token_stride + uint64_t{head} * head_stride;
  }
};

// q, k or v.
struct Part {
  uint32_t first_row;
  int32_t num_heads;
  uint32_t num_lanes;      // leaves out still channels that can stay as they are
  uint32_t norm_is_float;  // or else of the heads' dtype
  const char* norm;
  NarrowHeads in;
  NarrowHeads out;
  Cache cache;
};

// Where a lane's vectors lie in a head: at first + lane * step, and `gap` bytes on.
struct Spacing {
  uint32_t first;  // may have wrapped round
  uint32_t step;
  uint32_t gap;
};

struct Lanes {
  Spacing reads;
  Spacing writes;
};

struct RotaryPlan {
  uint32_t num_tokens;  // in each batch
  uint32_t first_k_row;
  uint32_t first_v_row;
  uint32_t num_rows;
  uint32_t turning_lanes;
  uint32_t num_pairs;
  uint32_t num_angles;  // twice the pairs, if their members have an axis each
  uint32_t num_dims;
  DType position_dtype;
  NarrowHeads positions;
  const float* frequencies;
  const int32_t* axes;  // [num_angles]
  float scale;
  float sine_scale;
  float eps;
  float norm_offset;
  float inverse_head_dim;
  uint32_t reads_adjacent;
  uint32_t writes_adjacent;
  uint32_t pairs_within_vectors;  // adjacent pairs, spaced as halves are, so that each store fills whole sectors
  uint32_t swaps_sines;
  DType cache_dtype;
  Slots slots;
  Lanes lanes[3];  // that turn, that are still, and of v
  Part parts[3];
};

}  // namespace prelayer::cuda
