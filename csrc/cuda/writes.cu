// Admission's writes ride in a kernel's arguments: they need no staging buffer, and a request's entries
// change together, between two steps.
#include "launch.h"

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

}  // namespace

cudaError_t launch_writes(const char* script, int32_t num_bytes, cudaStream_t stream) {
  constexpr int kSmall = 380;  // fewer argument bytes launch sooner
  if (num_bytes > kMaxScriptBytes) return cudaErrorInvalidValue;
  return num_bytes <= kSmall ? launch<kSmall>(script, num_bytes, stream)
                             : launch<kMaxScriptBytes>(script, num_bytes, stream);
}

}  // namespace prelayer::cuda
