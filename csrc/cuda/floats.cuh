// The three float types, a word at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../common.h"

namespace prelayer::cuda {

template <typename T>
constexpr int kPerVector = 16 / sizeof(T);

// One float, or two of 16 bits.
template <typename T>
__device__ __forceinline__ void widen_word(uint32_t word, float* out) {
  if constexpr (std::is_same_v<T, float>) {
    out[0] = bit_cast<float>(word);
  } else if constexpr (std::is_same_v<T, __half>) {
    const float2 pair = __half22float2(bit_cast<__half2_raw>(word));
    out[0] = pair.x, out[1] = pair.y;
  } else {
    out[0] = bit_cast<float>(word << 16), out[1] = bit_cast<float>(word & 0xFFFF0000);
  }
}

template <typename T>
__device__ __forceinline__ uint32_t narrow_word(const float* values) {
  if constexpr (std::is_same_v<T, float>) {
    return bit_cast<uint32_t>(values[0]);
  } else if constexpr (std::is_same_v<T, __half>) {
    return bit_cast<uint32_t, __half2_raw>(__floats2half2_rn(values[0], values[1]));
  } else {
    return bit_cast<uint32_t, __nv_bfloat162_raw>(__floats2bfloat162_rn(values[0], values[1]));
  }
}

__device__ __forceinline__ float load_float(const char* address, DType dtype) {
  if (dtype == DType::kFloat32) return *reinterpret_cast<const float*>(address);
  if (dtype == DType::kFloat16) return *reinterpret_cast<const __half*>(address);
  return *reinterpret_cast<const __nv_bfloat16*>(address);
}

__device__ __forceinline__ void store_float(char* address, DType dtype, float value) {
  if (dtype == DType::kFloat32) *reinterpret_cast<float*>(address) = value;
  if (dtype == DType::kFloat16) *reinterpret_cast<__half*>(address) = value;
  if (dtype == DType::kBFloat16) *reinterpret_cast<__nv_bfloat16*>(address) = value;
}

// Calls body with a value of the element type that `dtype` names.
template <typename Body>
auto with_float_type(DType dtype, Body body) {
  if (dtype == DType::kFloat16) return body(__half{});
  if (dtype == DType::kBFloat16) return body(__nv_bfloat16{});
  return body(float{});
}

}  // namespace prelayer::cuda
