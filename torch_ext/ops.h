// Every op, once: its schema, and the function that checks its arguments. docs/ops.md describes them.
//
// That function describes the work in a struct of csrc/, and hands it to Backend::run(work, device_index). Where its
// `Tensor` is a template parameter, it is torch's tensor or the View of a direct call.
#pragma once

#include <string>
#include <vector>

#include "cache_ops.h"
#include "gradient_ops.h"
#include "rotary_ops.h"
#include "step_ops.h"

#define PRELAYER_EXPORT extern "C" __attribute__((visibility("default")))
#define PRELAYER_BOTH_WAYS(op) TORCH_BOX(&(op<Backend, Tensor>)), direct<op<Backend, View>>

namespace prelayer::ext {

struct Definition {
  std::string name;
  std::string signature;
  void (*boxed)(StableIValue*, uint64_t, uint64_t);
  DirectOp direct = nullptr;
};

// Tables are declared mutable: the kernels mark faults in them, and a compiler that took one for a constant
// would bake today's requests into its graph.
template <typename Backend>
std::vector<Definition> definitions() {
  const std::string batch = "Tensor idx_mapping, Tensor query_start_loc, Tensor num_computed_tokens, ";
  const std::string dense =
      "(Tensor(a!) positions, Tensor prefill_positions, Tensor prefill_delta, Tensor idx_mapping, "
      "Tensor query_start_loc, Tensor prefill_lens, Tensor num_computed_tokens) -> ()";
  const std::string layout =
      "Tensor frequencies, Tensor axes, int head_dim, bool reads_adjacent=False, bool writes_adjacent=False, "
      "int offset=0, float scale=1.0, bool heads_first=False, ";
  const std::string norms = "Tensor? q_norm=None, Tensor? k_norm=None, float eps=1e-06, float norm_offset=0.0";
  return {
      {"prepare_inputs",
       "(Tensor(a!) embeds, Tensor(b!) positions, Tensor(c!) row_table, Tensor(d!) position_table, "
       "Tensor embedding_weight, Tensor input_ids, " +
           batch +
           "float embed_scale=1.0, int vocab_start=0, "
           "int vocab_stop=-1, bool write_rows=True, bool per_token=False) -> ()",
       PRELAYER_BOTH_WAYS(prepare_inputs)},
      {"prepare_positions",
       "(Tensor(a!) positions, Tensor(b!) position_table, " + batch +
           "Tensor? prefill_lens=None, int max_num_tokens=-1, bool per_token=False) -> ()",
       PRELAYER_BOTH_WAYS(prepare_positions)},
      {"overlay_embeds", "(Tensor(a!) embeds, Tensor(b!) row_table, " + batch + "bool per_token=False) -> ()",
       PRELAYER_BOTH_WAYS(overlay_embeds)},
      {"prepare_mrope_positions", dense, TORCH_BOX(&prepare_mrope_positions<Backend>)},
      {"prepare_mrope_positions_cpu", dense, TORCH_BOX(&prepare_mrope_positions<Backend>)},
      {"apply_rope",
       "(Tensor positions, Tensor q, Tensor? k, " + layout + "bool transposed=False, " + norms +
           ") -> (Tensor, Tensor)",
       TORCH_BOX(&apply_rope<Backend>), direct<apply_rope_into<Backend, View>>},
      {"apply_rope_backward",
       "(Tensor positions, Tensor q, Tensor? k, Tensor q_grad, Tensor? k_grad, " + layout + norms +
           ") -> (Tensor, Tensor, Tensor, Tensor)",
       TORCH_BOX(&apply_rope_backward<Backend>)},
      {"apply_rope_", "(Tensor positions, Tensor(a!) q, Tensor(b!)? k, " + layout + norms + ") -> ()",
       PRELAYER_BOTH_WAYS(apply_rope_)},
      {"apply_rope_qkv_",
       "(Tensor positions, Tensor(a!) qkv, int num_heads, int num_kv_heads, " + layout + norms + ") -> ()",
       PRELAYER_BOTH_WAYS(apply_rope_qkv_)},
      {"apply_rope_and_cache_",
       "(Tensor positions, Tensor(a!) q, Tensor(b!) k, Tensor v, Tensor(c!) k_cache, Tensor(d!) v_cache, Tensor "
       "slots, " +
           layout + norms + ", Tensor? k_scale=None, Tensor? v_scale=None) -> ()",
       PRELAYER_BOTH_WAYS(apply_rope_and_cache_)},
  };
}

template <typename Backend, typename Library>
void register_ops(Library& library) {
  for (const Definition& op : definitions<Backend>()) library.impl(op.name.c_str(), op.boxed);
}

template <typename Backend>
DirectOp find_direct(const char* name) {
  for (const Definition& op : definitions<Backend>()) {
    if (op.name == name) return op.direct;
  }
  return nullptr;
}

}  // namespace prelayer::ext
