// The CUDA kernels' launchers. Each queues its kernel on `stream` and never waits for the device.
#pragma once

#include <cuda_runtime_api.h>

#include "../rotary.h"
#include "../step.h"

namespace prelayer::cuda {

template <Op op>
cudaError_t launch_step(const Step& step, cudaStream_t stream);

// There is at least one token and one head.
cudaError_t launch_rotation(const Rotation& rotation, cudaStream_t stream);

// The most that one launch carries among its arguments.
constexpr int32_t kMaxLaunchBytes = 4000;

// Applies a script of small writes, each a device address (8 bytes), a size in bytes (4) and that much
// data, a multiple of 4. Each write must fit a launch; a longer script takes several.
cudaError_t launch_writes(const char* script, int64_t num_bytes, cudaStream_t stream);

}  // namespace prelayer::cuda
