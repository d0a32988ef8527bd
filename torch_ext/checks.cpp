// The ops without kernels, on any device: they check their arguments and allocate their results, for the Triton
// back end to fill.
#include "registration.h"

namespace prelayer {

struct NoBackend {
  static void rotate(const Rotation&, int32_t) {}

  template <Op op>
  static void run(const Step&, int32_t) {}
};

STABLE_TORCH_LIBRARY_IMPL(prelayer_checks, CompositeExplicitAutograd, library) {
  ext::register_ops<NoBackend>(library);
}

}  // namespace prelayer
