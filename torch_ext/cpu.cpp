// Binds the CPU kernels to the ops and to torch's thread pool.
#include <torch/csrc/stable/ops.h>

#include "../csrc/cpu/known_tables.h"
#include "../csrc/cpu/parallel.h"
#include "../csrc/cpu/writes.h"
#include "ops.h"

namespace prelayer {

void cpu::parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  if (count <= grain) return body(0, count);
  torch::stable::parallel_for(0, count, grain, body);
}

// From host_faults.cpp, as this library knows nothing of Python.
static void (*throw_for_python)(const cpu::BadBatch&) = [](const cpu::BadBatch& error) { throw error; };

struct CpuBackend {
  static void run(const auto& work, int32_t) {
    try {
      cpu::run(work);
    } catch (const cpu::BadBatch& error) {
      throw_for_python(error);
    }
  }
};

STABLE_TORCH_LIBRARY_IMPL(prelayer, CPU, library) { ext::register_ops<CpuBackend>(library); }

PRELAYER_EXPORT void prelayer_start(int64_t stamp, Refusal refusal, decltype(throw_for_python) thrower) {
  throw_refusal = refusal;
  ext::process_stamp = stamp;
  throw_for_python = thrower;
}

PRELAYER_EXPORT void prelayer_write(const char* script, int64_t num_bytes) { cpu::apply_writes(script, num_bytes); }
PRELAYER_EXPORT void prelayer_know_table(const void* table, int64_t host_bytes) { cpu::know_table(table, host_bytes); }
PRELAYER_EXPORT void prelayer_forget_table(const void* table) { cpu::forget_table(table); }
PRELAYER_EXPORT bool prelayer_is_known_table(const void* table) { return cpu::is_known_table(table); }
PRELAYER_EXPORT ext::DirectOp prelayer_direct(const char* name) { return ext::find_direct<CpuBackend>(name); }

}  // namespace prelayer
