// The three float types, alone and 16 bytes at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../common.h"

namespace prelayer::cuda {

template <typename T>
constexpr int kPerVector = 16 / sizeof(T);

template <typename T>
__device__ __forceinline__ void widen(uint4 vector, float* out) {
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      out[i] = __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, __half>) {
      const float2 pair = __half22float2(bit_cast<__half2_raw>(words[i]));
      out[2 * i] = pair.x, out[2 * i + 1] = pair.y;
    } else {
      out[2 * i] = __uint_as_float(words[i] << 16), out[2 * i + 1] = __uint_as_float(words[i] & 0xFFFF0000);
    }
  }
}

template <typename T>
__device__ __forceinline__ uint4 narrow(const float* values) {
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      words[i] = __float_as_uint(values[i]);
    } else if constexpr (std::is_same_v<T, __half>) {
      words[i] = bit_cast<uint32_t, __half2_raw>(__floats2half2_rn(values[2 * i], values[2 * i + 1]));
    } else {
      words[i] = bit_cast<uint32_t, __nv_bfloat162_raw>(__floats2bfloat162_rn(values[2 * i], values[2 * i + 1]));
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// A streaming store is the first to leave L2.
__device__ __forceinline__ void store_vector(void* row, uint32_t i, uint4 vector, bool streaming = false) {
  uint4* address = static_cast<uint4*>(row) + i;
  if (streaming) {
    __stcs(address, vector);
  } else {
    *address = vector;
  }
}

// Calls body with a value of the element type that `dtype` names.
template <typename Body>
auto with_float_type(DType dtype, Body body) {
  if (dtype == DType::kFloat16) return body(__half{});
  if (dtype == DType::kBFloat16) return body(__nv_bfloat16{});
  return body(float{});
}

}  // namespace prelayer::cuda
