"""A tiny random model of any causal type that transformers has, made by shrinking its default config."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CAUSAL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
HIDDEN, VOCAB, LAYERS, WINDOW = 32, 160, 4, 6

_SIZES = {
    HIDDEN: "hidden_size n_embd d_model embed_dim word_embed_proj_dim emb_dim embedding_size input_embedding_size "
    "output_embedding_size",
    VOCAB: "vocab_size vocab_size_per_layer_input",
    WINDOW: "sliding_window attention_chunk_size window_size sliding_window_size attention_window_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim linear_num_value_heads",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads",
    1: "n_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    8: "head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim kv_channels global_head_dim hidden_size_per_layer_input "
    "linear_key_head_dim linear_value_head_dim laurel_rank mamba_chunk_size mamba_d_state ssm_state_size",
    16: "kv_lora_rank q_lora_rank",
    48: "intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim moe_intermediate_size ffn_hidden_size dff "
    "shared_expert_intermediate_size intermediate_size_mlp shared_intermediate_size expert_ffn_hidden_size d_ff "
    "dense_intermediate_size",
    128: "max_position_embeddings n_positions",
}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers depth"
_SIZE_OF = {name: size for size, names in [*_SIZES.items(), (LAYERS, _DEPTHS)] for name in names.split()}
_UNSET_BY_DEFAULT = ("num_key_value_heads", "num_experts_per_tok", "head_dim")


def _shrunk(config):
    """The keywords that make a small config of the same class."""
    fields = {}
    num_layers = next((vars(config)[name] for name in _DEPTHS.split() if name in vars(config)), None)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            fields[name] = {**_shrunk(value), **({"model_type": value.model_type} if value.model_type else {})}
        elif name in _SIZE_OF and (type(value) is int or (value is None and name in _UNSET_BY_DEFAULT)):
            fields[name] = _SIZE_OF[name]
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            fields[name] = 0 if name == "pad_token_id" else VOCAB - 1 - len(fields) % 8
        elif isinstance(value, list) and len(value) == num_layers and value and not name.startswith("_"):
            last = next((item for item in reversed(value) if item != value[0]), value[0])
            fields[name] = [_SIZE_OF.get(name, item) for item in (value[0], last) * (LAYERS // 2)]
    if "hidden_size_per_layer_input" in fields and "laurel_rank" not in fields:  # Gemma 4 widens some heads
        fields["global_head_dim"] = 16
    if "kv_lora_rank" in fields:
        fields["num_key_value_heads"] = 4
    if hasattr(config, "is_decoder"):
        fields["is_decoder"] = True
    return fields


def tiny_causal(model_type, **changes):
    """Raises if the type cannot be built this way. Every weight is random, so that no layer starts as a no-op."""
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default)(**{**_shrunk(default), "tie_word_embeddings": False, **changes})
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > 20_000_000:
        raise MemoryError(f"{size} parameters")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        is_gain = parameter.dim() <= 1 and not name.endswith("bias")
        torch.nn.init.normal_(parameter, 1.0 if is_gain else 0.0, 0.25)
    model.generation_config = transformers.GenerationConfig()
    return model


def tiny_longrope(**changes):
    """Its trained length is 32."""
    rope = {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "short_factor": [1.0] * 4,
        "long_factor": [1.5, 3.0, 4.0, 8.0],
    }
    return tiny_causal("phi3", original_max_position_embeddings=32, rope_parameters=rope, **changes)
