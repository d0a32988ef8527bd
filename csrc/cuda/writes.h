#pragma once

#include "../common.h"

namespace prelayer::cuda {

// The most that one launch carries among its arguments.
constexpr int32_t kMaxLaunchBytes = 4000;

// Applies a script of small writes, each a device address (8 bytes), a size in bytes (4) and that much
// data, a multiple of 4. Each write must fit a launch; a longer script takes several.
Error launch_writes(const char* script, int64_t num_bytes, Stream stream);

}  // namespace prelayer::cuda
