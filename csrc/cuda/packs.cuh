// A few neighbouring channels, moved as one vector of 4 to 16 bytes. Only floats fill two.
#pragma once

#include <cuda_fp8.h>

#include "floats.cuh"

namespace prelayer::cuda {

template <typename T, int V>
struct alignas(V * sizeof(T) < 16 ? V * sizeof(T) : 16) Pack {
  static constexpr int kWords = V * sizeof(T) / 4;
  uint32_t words[kWords];

  __device__ __forceinline__ void widen(float* out) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) widen_word<T>(words[i], out + i * (V / kWords));
  }

  static __device__ __forceinline__ Pack narrow(const float* values) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) pack.words[i] = narrow_word<T>(values + i * (V / kWords));
    return pack;
  }

  // Loads `at_once`, of one vector of global memory, stay in their order. The compiler moves others down towards their
  // first use, where they may stand behind the wait for another.
  static __device__ __forceinline__ Pack load(const void* address, bool at_once = false) {
    if (!at_once || kWords > 4) return *static_cast<const Pack*>(address);
    Pack pack;
    uint32_t* w = pack.words;
    if constexpr (kWords == 1) {
      asm volatile("ld.relaxed.cta.global.b32 %0, [%1];" : "=r"(w[0]) : "l"(address) : "memory");
    } else if constexpr (kWords == 2) {
      asm volatile("ld.relaxed.cta.global.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(address) : "memory");
    } else if constexpr (kWords == 4) {
      asm volatile("ld.relaxed.cta.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "l"(address)
                   : "memory");
    }
    return pack;
  }

  __device__ __forceinline__ void store(void* address) const { *static_cast<Pack*>(address) = *this; }
};

__device__ __forceinline__ Words read_words(const char* address, bool wide, bool at_once) {
  if (!at_once) return {address, wide};
  Words words;
  words.low = Pack<float, 1>::load(address, true).words[0];
  words.high = Pack<float, 1>::load(address + sizeof(int32_t) * wide, true).words[0];
  return words;
}

// From a0 b0 a1 b1 ... over both packs, to the a's in the first and the b's in the second.
template <typename T, int V>
__device__ __forceinline__ void unzip(Pack<T, V> (&packs)[2]) {
  constexpr int W = Pack<T, V>::kWords;
  const Pack<T, V> was[] = {packs[0], packs[1]};
#pragma unroll
  for (int i = 0; i < W; ++i) {
    const uint32_t x = was[2 * i / W].words[2 * i % W], y = was[(2 * i + 1) / W].words[(2 * i + 1) % W];
    packs[0].words[i] = sizeof(T) == 4 ? x : __byte_perm(x, y, 0x5410);
    packs[1].words[i] = sizeof(T) == 4 ? y : __byte_perm(x, y, 0x7632);
  }
}

template <typename T, int V>
__device__ __forceinline__ void zip(Pack<T, V> (&packs)[2]) {
  constexpr int W = Pack<T, V>::kWords;
  const Pack<T, V> was[] = {packs[0], packs[1]};
#pragma unroll
  for (int i = 0; i < W; ++i) {
    const uint32_t a = was[0].words[i], b = was[1].words[i];
    packs[2 * i / W].words[2 * i % W] = sizeof(T) == 4 ? a : __byte_perm(a, b, 0x5410);
    packs[(2 * i + 1) / W].words[(2 * i + 1) % W] = sizeof(T) == 4 ? b : __byte_perm(a, b, 0x7632);
  }
}

// Before sm_89 this is some hundred instructions, too many to repeat for every pair of channels.
template <__nv_fp8_interpretation_t kKind>
#if __CUDA_ARCH__ < 890
__noinline__
#endif
    __device__ uint16_t round_to_float8(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, kKind);
}

// Stores x / scale, saturated. One reciprocal and a correction give the quotients that `/` would.
class Float8Scale {
 public:
  __device__ __forceinline__ explicit Float8Scale(float scale)
      : shift_(fabsf(scale) < 0x1p-60f ? 0x1p64f : (fabsf(scale) > 0x1p60f ? 0x1p-64f : 1.0f)),
        scale_(scale * shift_),
        inverse_(1 / scale_) {}

  template <typename T, int V>
  __device__ __forceinline__ void store(const Pack<T, V> (&packs)[2], DType dtype, void* first, void* second) const {
    float x[2][V];
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      packs[v].widen(x[v]);
#pragma unroll
      for (float& value : x[v]) value = divide(value);
    }
    if (dtype == DType::kFloat8E4M3) {
      store_rounded<__NV_E4M3>(x[0], first), store_rounded<__NV_E4M3>(x[1], second);
    } else {
      store_rounded<__NV_E5M2>(x[0], first), store_rounded<__NV_E5M2>(x[1], second);
    }
  }

 private:
  __device__ __forceinline__ float divide(float x) const {
    x = __fmul_rn(x, shift_);
    const float near = __fmul_rn(x, inverse_), exact = fmaf(fmaf(-near, scale_, x), inverse_, near);
    return fabsf(exact) > 0 ? exact : near;  // which keeps an infinity, and the sign of a zero
  }

  template <__nv_fp8_interpretation_t kKind, int V>
  static __device__ __forceinline__ void store_rounded(const float (&values)[V], void* address) {
    using Bytes = std::conditional_t<V == 8, uint64_t, std::conditional_t<V == 4, uint32_t, uint16_t>>;
    Bytes bytes = 0;
#pragma unroll
    for (int i = 0; i < V; i += 2) {
      bytes |= Bytes{round_to_float8<kKind>(values[i], values[i + 1])} << 8 * i;
    }
    *static_cast<Bytes*>(address) = bytes;
  }

  float shift_;  // keeps the reciprocal and the remainder in range
  float scale_;
  float inverse_;
};

}  // namespace prelayer::cuda
