// The float types, converted without branches so that loops over them vectorise.
#pragma once

#include "../common.h"

// Compiles a function for several instruction sets; the loader picks one.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define PRELAYER_VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define PRELAYER_VECTORISED
#endif

// No pass of the loop that follows reads what another writes. It stays a loop, which GCC then vectorises.
#ifdef __clang__
#define PRELAYER_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define PRELAYER_INDEPENDENT _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#endif

namespace prelayer::cpu {

struct Float32 {
  float value;

  PRELAYER_INLINE float widen() const { return value; }
  static PRELAYER_INLINE Float32 round(float value) { return {value}; }
};

// Each type of 16 bits converts to and from the upper half of a word.
template <typename Format>
struct Half {
  uint16_t bits;

  PRELAYER_INLINE float widen() const { return Format::widen(uint32_t{bits} << 16); }
  static PRELAYER_INLINE Half round(float value) { return {static_cast<uint16_t>(Format::round(value) >> 16)}; }
};

struct BFloat16Format {
  static PRELAYER_INLINE float widen(uint32_t word) { return bit_cast<float>(word); }
  // The lower half of the result is left over from the rounding.
  static PRELAYER_INLINE uint32_t round(float value) {
    const auto word = bit_cast<uint32_t>(value);
    return value != value ? 0x7FC00000 : word + 0x7FFF + (word >> 16 & 1);
  }
};

struct Float16Format {
  static PRELAYER_INLINE float widen(uint32_t word) {
    const int32_t size = word >> 16 & 0x7FFF;
    // The exponent's bias grows by 112; infinity and NaN need as much again to fill the wider field.
    const int32_t normal = (size << 13) + (size >= 0x7C00 ? 224 << 23 : 112 << 23);
    const auto subnormal = bit_cast<int32_t>(static_cast<float>(size) * 0x1p-24f);
    return bit_cast<float>(static_cast<uint32_t>(size < 0x400 ? subnormal : normal) | (word & 0x80000000));
  }
  static PRELAYER_INLINE uint32_t round(float value) {
    const auto word = bit_cast<uint32_t>(value);
    const auto size = static_cast<int32_t>(word & 0x7FFFFFFF);
    const int32_t normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    const int32_t subnormal = bit_cast<int32_t>(bit_cast<float>(size) + 0.5f) - (126 << 23);
    const int32_t finite = size < 113 << 23 ? subnormal : (normal < 0x7C00 ? normal : 0x7C00);
    return (size > 0x7F800000 ? 0x7E00 : finite) << 16 | (word & 0x80000000);
  }
};

using BFloat16 = Half<BFloat16Format>;
using Float16 = Half<Float16Format>;

// Two neighbouring channels. In 16 bits they are one word, so a loop over couples needs no shuffles.
struct Couple {
  float even;
  float odd;

  static PRELAYER_INLINE Couple load(const Float32* from) { return {from[0].value, from[1].value}; }
  PRELAYER_INLINE void store(Float32* to) const { to[0] = {even}, to[1] = {odd}; }

  template <typename Format>
  static PRELAYER_INLINE Couple load(const Half<Format>* from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return {Format::widen(word << 16), Format::widen(word & 0xFFFF0000)};
  }
  template <typename Format>
  PRELAYER_INLINE void store(Half<Format>* to) const {
    const uint32_t word = Format::round(even) >> 16 | (Format::round(odd) & 0xFFFF0000);
    memcpy(to, &word, sizeof word);
  }
};

// Saturates at `kMax`, the largest finite value, as infinities do too.
template <int kMantissaBits, int kBias, int kMax>
struct Float8 {
  uint8_t bits;

  static PRELAYER_INLINE Float8 round(float value) {
    constexpr int kDropped = 23 - kMantissaBits;
    constexpr int32_t kLimit = std::bit_cast<int32_t>(float{kMax}), kRounder = (128 - kBias + kDropped) << 23;
    const auto word = bit_cast<uint32_t>(value);
    const auto whole = static_cast<int32_t>(word & 0x7FFFFFFF), size = whole < kLimit ? whole : kLimit;
    const int32_t normal =
        (size - ((127 - kBias) << 23) + (1 << (kDropped - 1)) - 1 + (size >> kDropped & 1)) >> kDropped;
    const int32_t subnormal = bit_cast<int32_t>(bit_cast<float>(size) + bit_cast<float>(kRounder)) - kRounder;
    const int32_t finite = size < (128 - kBias) << 23 ? subnormal : normal;
    return {static_cast<uint8_t>((whole > 0x7F800000 ? 0x7F : finite) | (word >> 24 & 0x80))};
  }
};

using Float8E4M3 = Float8<3, 7, 448>;
using Float8E5M2 = Float8<2, 15, 57344>;

// Calls body with a value of the element type that `dtype` names.
template <typename Body>
PRELAYER_INLINE void with_float_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(Float32{});
  if (dtype == DType::kFloat16) return body(Float16{});
  body(BFloat16{});
}

}  // namespace prelayer::cpu
