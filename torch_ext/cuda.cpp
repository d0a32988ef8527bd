// Binds the CUDA kernels to the ops, on the arguments' device and torch's current stream.
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>

#include "../csrc/cuda/writes.h"
#include "ops.h"

namespace prelayer {
namespace {

using torch::stable::accelerator::DeviceGuard;

bool (*is_known_table)(const void*);  // the CPU library's

// Found at run time, so that this library also builds beside a CPU-only torch.
cudaStream_t current_stream(int32_t device_index) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto get = [] {
    void* torch_cuda = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = torch_cuda ? dlsym(torch_cuda, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (symbol == nullptr) throw std::runtime_error("prelayer's CUDA kernels need a CUDA build of torch");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream;
  TORCH_ERROR_CODE_CHECK(get(device_index, &stream));
  return static_cast<cudaStream_t>(stream);
}

// With the cure, if the library was not built for the current device.
std::string explain(cudaError_t error) {
  int device = 0, major = 0, minor = 0;
  if (error != cudaErrorNoKernelImageForDevice || cudaGetDevice(&device) != cudaSuccess) {
    return cudaGetErrorString(error);
  }
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  return message("its CUDA library was not built for this GPU. Install it again with TORCH_CUDA_ARCH_LIST=", major, ".",
                 minor, ", or set PRELAYER_BACKEND=triton");
}

void check(cuda::Error error) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(message("prelayer could not launch a kernel: ", explain(cudaError_t(error))));
}

// A kernel follows no table of another process, but cannot raise, and a saved program has no state whose check()
// would. So a table that no state owns has its stamp read back before it is used.
template <typename Entry>
void require_ours(const Table<Entry>& table, const char* name, cudaStream_t stream) {
  if (table.rows == nullptr || is_known_table(table.rows)) return;
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream, &capture));
  if (capture != cudaStreamCaptureStatusNone) return;
  Header header;
  check(cudaMemcpyAsync(&header, table.rows, sizeof header, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  PRELAYER_REQUIRE(header.stamp == table.stamp, name, kForeignTable);
}

struct CudaBackend {
  template <typename Work>
  static void run(const Work& work, int32_t device_index) {
    int current;
    std::optional<DeviceGuard> guard;  // it allocates, so only where needed
    if (cudaGetDevice(&current) != cudaSuccess || current != device_index) guard.emplace(device_index);
    const cudaStream_t stream = current_stream(device_index);
    if constexpr (std::is_base_of_v<Step, Work>) {
      require_ours(work.row_table, "row_table", stream);
      require_ours(work.position_table, "position_table", stream);
    }
    check(cuda::run(work, stream));
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(prelayer, CUDA, library) { ext::register_ops<CudaBackend>(library); }

PRELAYER_EXPORT void prelayer_start(int64_t stamp, Refusal refusal, decltype(is_known_table) is_known) {
  throw_refusal = refusal;
  ext::process_stamp = stamp;
  is_known_table = is_known;
}

PRELAYER_EXPORT ext::DirectOp prelayer_direct(const char* name) { return ext::find_direct<CudaBackend>(name); }

// Admission calls this through ctypes, with the device current: it is no op, because no graph may hold it.
// Returns null, or what went wrong.
PRELAYER_EXPORT const char* prelayer_write(const char* script, int64_t num_bytes, cudaStream_t stream) {
  const auto error = cudaError_t(cuda::launch_writes(script, num_bytes, stream));
  if (error == cudaSuccess) return nullptr;
  thread_local std::string reason;
  return (reason = explain(error)).c_str();
}

}  // namespace prelayer
