#pragma once

#include <cstdint>
#include <functional>

namespace prelayer::cpu {

// Calls body(begin, end) over [0, count) on the host framework's threads, `grain` or more items to a call.
// Defined by the layer that binds the kernels.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

}  // namespace prelayer::cpu
