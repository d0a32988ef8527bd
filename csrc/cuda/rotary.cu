// Chooses a rotation's kernel. All those that go by vectors give the same bits.
#include "rotary_128.cuh"
#include "rotary_elements.cuh"
#include "rotary_planner.h"
#include "rotary_vectors.cuh"

namespace prelayer::cuda {
namespace {

// Up to this many heads in all, each has a warp.
constexpr int64_t kVeryFewHeads = 2048;
// Up to this many, more threads with less to do finish sooner.
constexpr int64_t kFewHeads = 16384;

template <typename Tile, bool kAnyPairing, bool kNorm, bool kCache>
cudaError_t launch_kernel(const Rotation& r, cudaStream_t stream) {
  const RotaryPlan plan = make_plan<Tile>(r, kCache);
  const dim3 block = choose_block<Tile>(r, plan);
  const dim3 grid(ceil_div(r.num_tokens, block.z), ceil_div(plan.num_rows, block.y), r.num_batches);
  const size_t bytes = Tile::kOwnAngles ? 0 : block.z * 2 * plan.num_angles * sizeof(float);
  return launch_overlapped<vector_kernel<Tile, kAnyPairing, kNorm, kCache>>(grid, block, bytes, stream, plan);
}

template <typename Tile, bool kCache>
cudaError_t launch_tiled(const Rotation& r, cudaStream_t stream) {
  return with_flag(has_any_pairing(r), [&](auto any) {
    return with_flag(has_norm(r), [&](auto norm) {
      return launch_kernel<Tile, decltype(any)::value, decltype(norm)::value, kCache>(r, stream);
    });
  });
}

template <bool kCache>
bool fits(const Rotation& r, int V) {
  return rotates_by_vectors(r, V) && (!kCache || caches_by_vectors(r, V));
}

// For a rotation that fits vectors of 16 bytes. Models run in 16 bits, so float32 has only the one tiling.
template <typename T, bool kCache>
cudaError_t launch_vectors(const Rotation& r, cudaStream_t stream) {
  constexpr int V = kPerVector<T>;
  if constexpr (V == 8) {
    const int64_t heads = int64_t{r.num_batches} * r.num_tokens * (r.q.num_heads + (1 + kCache) * r.k.num_heads);
    if (fits_warps(r, kCache)) return launch_warps<T, kCache>(r, heads, stream);
    if (heads <= kVeryFewHeads && !r.two_angles && fits<kCache>(r, 2))
      return launch_tiled<Tiling<T, 2, 1>, kCache>(r, stream);
    if (heads <= kFewHeads / 2 && !kCache && !has_norm(r) && has_common_heads(r))
      return launch_kernel<Tiling<T, 2, 4, true>, false, false, false>(r, stream);
    if (heads <= kFewHeads && fits<kCache>(r, 4)) return launch_tiled<Tiling<T, 4, 2, true>, kCache>(r, stream);
    // Four heads to a thread are best, unless they leave many places empty. A norm's setup needs four to pay for it.
    const auto places = [&r](int each) {
      return each * (ceil_div(r.q.num_heads, each) + ceil_div(r.k.num_heads, each));
    };
    if (!kCache && !has_norm(r) && 20 * places(4) > 21 * places(2)) {
      return with_flag(has_any_pairing(r), [&](auto any) {
        return launch_kernel<Tiling<T, V, 2>, decltype(any)::value, false, false>(r, stream);
      });
    }
  }
  return launch_tiled<Tiling<T, V, 4>, kCache>(r, stream);
}

template <typename T>
cudaError_t launch_rotation(const Rotation& r, cudaStream_t stream) {
  if (fits<false>(r, kPerVector<T>)) return launch_vectors<T, false>(r, stream);
  if constexpr (kPerVector<T> == 8) {
    if (fits<false>(r, 4)) return launch_tiled<Tiling<T, 4, 2>, false>(r, stream);  // heads of 72
  }
  return launch_overlapped<element_kernel<T>>(r.num_batches * r.num_tokens, kElementThreads, element_kernel_bytes(r),
                                              stream, r);
}

template <typename T>
cudaError_t launch(const Rotation& r, cudaStream_t stream) {
  const uint32_t num_stored = r.num_batches * r.write.slots.count;
  if (num_stored && fits<true>(r, kPerVector<T>)) return launch_vectors<T, true>(r, stream);
  const cudaError_t error = launch_rotation<T>(r, stream);
  if (error != cudaSuccess || num_stored == 0) return error;
  return launch_overlapped<element_cache_kernel<T>>(num_stored, kElementThreads, 0, stream, r);
}

}  // namespace

Error run(const Rotation& rotation, Stream stream) {
  return with_float_type(rotation.dtype, [&]<typename T>(T) { return launch<T>(rotation, stream); });
}

}  // namespace prelayer::cuda
