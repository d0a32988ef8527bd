// The ops' schemas. docs/ops.md describes them.
#include <torch/csrc/stable/library.h>

#include <string>

// Tables are declared mutable: the kernels mark faults in them, and a compiler that took one for a constant
// would bake today's requests into its graph.
static void define_ops(torch::stable::detail::StableLibrary& library) {
  library.def(
      "prepare_inputs(Tensor(a!) embeds, Tensor(b!) positions, Tensor(c!) row_table, Tensor(d!) "
      "position_table, "
      "Tensor embedding_weight, Tensor input_ids, Tensor idx_mapping, Tensor query_start_loc, "
      "Tensor num_computed_tokens, float embed_scale=1.0, int vocab_start=0, int vocab_stop=-1, "
      "bool write_rows=True, bool per_token=False) -> ()");
  library.def(
      "prepare_positions(Tensor(a!) positions, Tensor(b!) position_table, Tensor idx_mapping, "
      "Tensor query_start_loc, Tensor num_computed_tokens, Tensor? prefill_lens=None, int max_num_tokens=-1, "
      "bool per_token=False) -> ()");
  library.def(
      "overlay_embeds(Tensor(a!) embeds, Tensor(b!) row_table, Tensor idx_mapping, Tensor query_start_loc, "
      "Tensor num_computed_tokens, bool per_token=False) -> ()");
  for (const std::string name : {"prepare_mrope_positions", "prepare_mrope_positions_cpu"}) {
    const std::string schema =
        name +
        "(Tensor(a!) positions, Tensor prefill_positions, Tensor prefill_delta, Tensor idx_mapping, "
        "Tensor query_start_loc, Tensor prefill_lens, Tensor num_computed_tokens) -> ()";
    library.def(schema.c_str());
  }

  const std::string layout =
      "Tensor frequencies, Tensor axes, int head_dim, bool reads_adjacent=False, bool writes_adjacent=False, "
      "int offset=0, float scale=1.0, bool heads_first=False, ";
  const std::string norms = "Tensor? q_norm=None, Tensor? k_norm=None, float eps=1e-06) -> ()";
  for (const std::string& schema : {
           "apply_rope(Tensor positions, Tensor q, Tensor? k, " + layout + "bool transposed=False) -> (Tensor, Tensor)",
           "apply_rope_(Tensor positions, Tensor(a!) q, Tensor(b!)? k, " + layout + norms,
           "apply_rope_qkv_(Tensor positions, Tensor(a!) qkv, int num_heads, int num_kv_heads, " + layout + norms,
       }) {
    library.def(schema.c_str());
  }
}

STABLE_TORCH_LIBRARY(prelayer, library) { define_ops(library); }

// Private: see checks.cpp.
STABLE_TORCH_LIBRARY(prelayer_checks, library) { define_ops(library); }
