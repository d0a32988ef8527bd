// Binds the CUDA kernels to the ops, on the arguments' device and torch's current stream.
#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>

#include "../csrc/cuda/launch.h"
#include "known_tables.h"
#include "registration.h"

namespace prelayer {
namespace {

using torch::stable::accelerator::DeviceGuard;

ext::KnownTables known_tables;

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

template <typename Launch>
void launch_on(int32_t device_index, Launch launch) {
  int current;
  std::optional<DeviceGuard> guard;  // it allocates, so only where needed
  if (cudaGetDevice(&current) != cudaSuccess || current != device_index) guard.emplace(device_index);
  const cudaError_t error = launch(current_stream(device_index));
  if (error != cudaSuccess) {
    throw std::runtime_error(message("prelayer could not launch a kernel: ", cudaGetErrorString(error)));
  }
}

struct CudaBackend {
  static void rotate(const Rotation& rotation, int32_t device_index) {
    launch_on(device_index, [&rotation](cudaStream_t stream) { return cuda::launch_rotation(rotation, stream); });
  }

  template <Op op>
  static void run(const Step& step, int32_t device_index) {
    launch_on(device_index, [&step](cudaStream_t stream) {
      cudaError_t error = known_tables.require(step.row_table, "row_table", stream);
      if (error == cudaSuccess) error = known_tables.require(step.position_table, "position_table", stream);
      return error == cudaSuccess ? cuda::launch_step<op>(step, stream) : error;
    });
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(prelayer, CUDA, library) { ext::register_ops<CudaBackend>(library); }

PRELAYER_EXPORT void prelayer_set_stamp(int64_t stamp) { ext::process_stamp = stamp; }

PRELAYER_EXPORT void prelayer_know_table(const void* address, int64_t num_bytes) {
  known_tables.set(address, num_bytes != 0);
}

PRELAYER_EXPORT ext::DirectOp prelayer_direct(const char* name) { return ext::find_direct<CudaBackend>(name); }

}  // namespace prelayer

// Admission calls this through ctypes, with the device current: it is no op, because no graph may hold it.
// Returns null, or what went wrong.
PRELAYER_EXPORT const char* prelayer_write(const char* script, int64_t num_bytes, void* stream) {
  const cudaError_t error = prelayer::cuda::launch_writes(script, num_bytes, static_cast<cudaStream_t>(stream));
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
