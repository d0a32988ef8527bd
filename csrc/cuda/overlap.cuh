// Programmatic dependent launch, from Hopper on: a kernel's blocks are set up while the kernel before it
// finishes, which hides about a microsecond.
//
// A kernel launched this way calls wait_for_inputs() before it touches memory, and does not use __ldg, which
// the compiler may move above that wait.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#ifdef TUNE
inline int tune_pdl = 1;
#endif

namespace prelayer::cuda {

constexpr int kWarp = 32;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <typename Arguments>
__device__ __forceinline__ void wait_for_inputs(const Arguments& arguments) {
#if TUNE_WARM
  int sum = 0;
#pragma unroll
  for (int i = 0; i < sizeof(Arguments) / 4; i += 16) sum ^= reinterpret_cast<const int*>(&arguments)[i + threadIdx.z];
  if (sum == 0x12345679 && threadIdx.z) __trap();
#endif
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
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
#ifdef TUNE
  if (!tune_pdl) config.numAttrs = 0;
#endif
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace prelayer::cuda
