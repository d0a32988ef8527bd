// What host and device code share: element types and views of strided memory.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define PRELAYER_INLINE __host__ __device__ __forceinline__
#define PRELAYER_NO_UNROLL _Pragma("unroll 1")  // a short loop is over before its unrolled form is set up
#else
#define PRELAYER_INLINE inline __attribute__((always_inline))
#define PRELAYER_NO_UNROLL
#endif

struct CUstream_st;

namespace prelayer {

constexpr int kMaxDims = 8;

// A launcher queues its kernel on a cudaStream_t, never waits for the device, and returns a cudaError_t.
namespace cuda {
using Stream = CUstream_st*;
using Error = int;
}  // namespace cuda

// Tables store these numbers: python/prelayer/ops/tables.py has the same list.
enum class DType : int32_t { kFloat32, kFloat16, kBFloat16, kInt32, kInt64, kOther };

PRELAYER_INLINE int element_size(DType dtype) {
  if (dtype == DType::kInt64) return 8;
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 ? 2 : 4;
}

template <typename To, typename From>
PRELAYER_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

// A vector of int32 or int64. Strides are in bytes, here and in Matrix.
struct Indices {
  const char* data = nullptr;
  uint32_t stride = 0;
  bool wide = false;

  // Two loads and no branch, so that a GPU overlaps the reads of several vectors.
  PRELAYER_INLINE int64_t operator[](uint32_t i) const {
    const auto* word = reinterpret_cast<const int32_t*>(data + uint64_t{i} * stride);
    const int32_t low = word[0], high = word[wide];
    const auto upper = static_cast<uint32_t>(wide ? high : low >> 31);
    return static_cast<int64_t>(uint64_t{upper} << 32 | static_cast<uint32_t>(low));
  }
};

struct Matrix {
  char* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  DType dtype = DType::kOther;

  PRELAYER_INLINE char* row(int64_t i) const { return data + i * row_stride; }
  PRELAYER_INLINE char* at(int64_t i, int64_t j) const { return row(i) + j * column_stride; }
};

// The last i in [0, count) with key(i) <= value, for ascending keys; 0 if there is none.
template <typename Key>
PRELAYER_INLINE int32_t last_at_most(int32_t count, int64_t value, Key key) {
  int32_t first = 0;
  while (count > 1) {
    const int32_t half = count / 2;
    if (key(first + half) <= value) first += half;
    count -= half;
  }
  return first;
}

}  // namespace prelayer
