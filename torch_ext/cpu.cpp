// Binds the CPU kernels to the ops and to torch's thread pool.
#include <torch/csrc/stable/ops.h>

#include "../csrc/cpu/live_tables.h"
#include "../csrc/cpu/parallel.h"
#include "../csrc/cpu/rotary.h"
#include "../csrc/cpu/step.h"
#include "../csrc/cpu/writes.h"
#include "registration.h"

namespace prelayer {

void cpu::parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  if (count <= grain) return body(0, count);
  torch::stable::parallel_for(0, count, grain, body);
}

struct CpuBackend {
  static void rotate(const Rotation& rotation, int32_t) { cpu::rotate(rotation); }

  template <Op op>
  static void run(const Step& step, int32_t) {
    cpu::run_step<op>(step);
  }
};

STABLE_TORCH_LIBRARY_IMPL(prelayer, CPU, library) { ext::register_ops<CpuBackend>(library); }

PRELAYER_EXPORT void prelayer_set_stamp(int64_t stamp) { ext::process_stamp = stamp; }

PRELAYER_EXPORT void prelayer_write(const char* script, int64_t num_bytes) { cpu::apply_writes(script, num_bytes); }

PRELAYER_EXPORT void prelayer_know_table(const void* address, int64_t num_bytes) {
  cpu::set_live_table(address, num_bytes);
}

PRELAYER_EXPORT ext::DirectOp prelayer_direct(const char* name) { return ext::find_direct<CpuBackend>(name); }

}  // namespace prelayer
