// Programmatic dependent launch, from Hopper on: a kernel's blocks are set up while the kernel before it
// finishes, which gains most if that kernel lets them start early.
//
// A kernel launched this way calls wait_for_inputs() before it touches memory, and does not use __ldg, which
// the compiler may move above that wait.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <type_traits>

namespace prelayer::cuda {

constexpr int kWarp = 32;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Turns a flag into a template argument.
template <typename Body>
cudaError_t with_flag(bool flag, Body body) {
  return flag ? body(std::true_type{}) : body(std::false_type{});
}

__device__ __forceinline__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same, once `address` has been worked out. The compiler would otherwise wait first, and do that work afterwards.
__device__ __forceinline__ void wait_for_inputs(const void* address) {
#if __CUDA_ARCH__ >= 900
  // No aligned address is 1.
  asm volatile("{ .reg .pred p; setp.ne.u64 p, %0, 1; @p griddepcontrol.wait; }" ::"l"(address) : "memory");
#endif
}

// Asks the kernel, not the device: PTX for an older GPU also runs on Hopper, but does not wait.
template <auto kernel>
bool waits_for_inputs() {
  constexpr int kMaxDevices = 64;
  static std::atomic<int> versions[kMaxDevices];
  int device = 0;
  if (cudaGetDevice(&device) != cudaSuccess || device >= kMaxDevices) return false;
  if (versions[device] == 0) {
    cudaFuncAttributes attributes;
    if (cudaFuncGetAttributes(&attributes, kernel) != cudaSuccess) return false;
    versions[device] = attributes.ptxVersion;
  }
  return versions[device] >= 90;
}

template <auto kernel, typename... Arguments>
cudaError_t launch_overlapped(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
                              const Arguments&... arguments) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{grid, block, shared_bytes, stream, &overlap, waits_for_inputs<kernel>() ? 1u : 0u};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace prelayer::cuda
