// A GPU kernel follows no table of another process, but cannot raise, and a saved program has no state whose check()
// would. So a table at an address that no state has announced has its stamp read back, once, before it is used.
#pragma once

#include <cuda_runtime.h>

#include <mutex>
#include <unordered_set>

#include "../csrc/message.h"
#include "../csrc/tables.h"

namespace prelayer::ext {

class KnownTables {
 public:
  void set(const void* address, bool known) {
    const std::lock_guard lock(mutex_);
    if (known) {
      addresses_.insert(address);
    } else {
      addresses_.erase(address);
    }
  }

  template <typename Entry>
  cudaError_t require(const Table<Entry>& table, const char* name, cudaStream_t stream) {
    if (table.rows == nullptr || contains(table.rows)) return cudaSuccess;
    cudaStreamCaptureStatus capture;
    cudaError_t error = cudaStreamIsCapturing(stream, &capture);
    if (error != cudaSuccess || capture != cudaStreamCaptureStatusNone) return error;
    Header header;
    error = cudaMemcpyAsync(&header, table.rows, sizeof header, cudaMemcpyDeviceToHost, stream);
    if (error != cudaSuccess || (error = cudaStreamSynchronize(stream)) != cudaSuccess) return error;
    PRELAYER_REQUIRE(header.stamp == table.stamp, name, kForeignTable);
    set(table.rows, true);  // a compiler's copy of one of ours
    return cudaSuccess;
  }

 private:
  bool contains(const void* address) {
    const std::lock_guard lock(mutex_);
    return addresses_.contains(address);
  }

  std::mutex mutex_;
  std::unordered_set<const void*> addresses_;
};

}  // namespace prelayer::ext
