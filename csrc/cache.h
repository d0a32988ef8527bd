// The store of k and v into an engine's KV cache: its arguments.
//
//   token i goes to row slots[i] of both caches, and row = block * page_size + offset
#pragma once

#include "common.h"

namespace prelayer {

// [block, offset, head, channel], with strides in bytes.
struct Cache {
  char* data = nullptr;
  int64_t block_stride = 0;
  int64_t offset_stride = 0;
  int64_t head_stride = 0;
  int64_t channel_stride = 0;
  Divisor page_size;
  const char* scales = nullptr;  // of a float8 cache: float32 [heads], or null for 1
  int64_t scale_stride = 0;

  PRELAYER_INLINE char* head(uint32_t row, uint32_t head) const {
    const auto [block, offset] = page_size.divide(row);
    return data + block * block_stride + offset * offset_stride + head * head_stride;
  }
  PRELAYER_INLINE float scale(uint32_t head) const {
    return scales ? *reinterpret_cast<const float*>(scales + head * scale_stride) : 1.0f;
  }
};

// [batch, token]
struct Slots {
  Indices values;  // of the first batch
  int64_t batch_stride = 0;
  uint32_t count = 0;     // in each batch. Later tokens are not stored
  uint32_t num_rows = 0;  // that both caches have

  PRELAYER_INLINE const char* address(uint32_t batch, uint32_t token) const {
    return values.data + batch * batch_stride + uint64_t{token} * values.stride;
  }
  PRELAYER_INLINE Words read(uint32_t batch, uint32_t token) const { return {address(batch, token), values.wide}; }
  PRELAYER_INLINE int64_t at(uint32_t batch, uint32_t token) const {
    return token < count ? read(batch, token).integer(values.wide) : -1;
  }
  PRELAYER_INLINE bool is_row(int64_t slot) const { return static_cast<uint64_t>(slot) < num_rows; }
};

struct CacheWrite {
  Slots slots;                  // with none, the other fields mean nothing
  DType dtype = DType::kOther;  // of the caches: that of k, or a float8
  int32_t v_dim = 0;
  Heads v;  // as many heads as k
  Cache k_cache;
  Cache v_cache;
};

}  // namespace prelayer
