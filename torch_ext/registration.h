// The two ways into a back end: torch's dispatcher, and direct calls.
#pragma once

#include <string_view>

#include "rotary_ops.h"
#include "step_ops.h"

namespace prelayer::ext {

template <typename Backend, typename Library>
void register_ops(Library& library) {
  library.impl("prepare_inputs", TORCH_BOX(&(prepare_inputs<Backend, Tensor>)));
  library.impl("prepare_positions", TORCH_BOX(&(prepare_positions<Backend, Tensor>)));
  library.impl("overlay_embeds", TORCH_BOX(&(overlay_embeds<Backend, Tensor>)));
  library.impl("prepare_mrope_positions", TORCH_BOX(&prepare_mrope_positions<Backend>));
  library.impl("prepare_mrope_positions_cpu", TORCH_BOX(&prepare_mrope_positions<Backend>));
  library.impl("apply_rope", TORCH_BOX(&apply_rope<Backend>));
  library.impl("apply_rope_", TORCH_BOX(&(apply_rope_<Backend, Tensor>)));
  library.impl("apply_rope_qkv_", TORCH_BOX(&(apply_rope_qkv_<Backend, Tensor>)));
}

template <typename Backend>
DirectOp find_direct(std::string_view name) {
  if (name == "prepare_inputs") return direct<prepare_inputs<Backend, View>>;
  if (name == "prepare_positions") return direct<prepare_positions<Backend, View>>;
  if (name == "overlay_embeds") return direct<overlay_embeds<Backend, View>>;
  if (name == "apply_rope_") return direct<apply_rope_<Backend, View>>;
  if (name == "apply_rope_qkv_") return direct<apply_rope_qkv_<Backend, View>>;
  return nullptr;
}

}  // namespace prelayer::ext

#define PRELAYER_EXPORT extern "C" __attribute__((visibility("default")))
