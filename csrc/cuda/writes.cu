// Admission's writes ride in a kernel's arguments: they need no staging buffer, and a request's entries
// change together, between two steps.
#include "writes.h"

namespace prelayer::cuda {
namespace {

constexpr int kThreads = 128;

template <int kBytes>
struct Script {
  int32_t num_words;
  uint32_t words[kBytes / 4];
};

template <int kBytes>
__global__ void writes_kernel(const __grid_constant__ Script<kBytes> script) {
  for (int32_t at = 0; at < script.num_words;) {
    auto* to = reinterpret_cast<uint32_t*>(uint64_t{script.words[at + 1]} << 32 | script.words[at]);
    const int32_t count = script.words[at + 2] / 4;
    at += 3;
    for (int32_t i = threadIdx.x; i < count; i += kThreads) to[i] = script.words[at + i];
    at += count;
  }
}

template <int kBytes>
cudaError_t launch(const char* data, int32_t num_bytes, cudaStream_t stream) {
  Script<kBytes> script{num_bytes / 4, {}};
  memcpy(script.words, data, num_bytes);
  writes_kernel<<<1, kThreads, 0, stream>>>(script);
  return cudaGetLastError();
}

// The size of as many whole writes as one launch carries.
int64_t fitting_bytes(const char* script, int64_t num_bytes) {
  int64_t taken = 0;
  while (taken < num_bytes) {
    int32_t size;
    memcpy(&size, script + taken + 8, sizeof size);
    if (taken + 12 + size > kMaxLaunchBytes) break;
    taken += 12 + size;
  }
  return taken;
}

}  // namespace

Error launch_writes(const char* script, int64_t num_bytes, Stream stream) {
  constexpr int kSmall = 380;  // fewer argument bytes launch sooner
  while (num_bytes > 0) {
    const int64_t part = fitting_bytes(script, num_bytes);
    if (part == 0) return cudaErrorInvalidValue;
    const cudaError_t error =
        part <= kSmall ? launch<kSmall>(script, part, stream) : launch<kMaxLaunchBytes>(script, part, stream);
    if (error != cudaSuccess) return error;
    script += part, num_bytes -= part;
  }
  return cudaSuccess;
}

}  // namespace prelayer::cuda
