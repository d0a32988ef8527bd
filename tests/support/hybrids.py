"""Tiny hybrids of transformers. Sizes that could be mistaken for each other all differ."""

import dataclasses

import pytest
import transformers

_SIZES = {
    **{"vocab_size": 50, "hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 4, "pad_token_id": 0},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512},
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 2),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 8),
    **{"num_experts_per_tok": 1, "n_group": 1, "topk_group": 1, "moe_shared_expert_intermediate_size": 8},
    **{"mamba_d_state": 10, "mamba_d_conv": 5, "mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_chunk_size": 32},
    **{"state_size": 10, "ssm_state_size": 10, "conv_kernel": 5, "n_groups": 2, "chunk_size": 32, "conv_L_cache": 5},
    **{"mamba_num_heads": 8, "mamba_head_dim": 6, "n_mamba_heads": 6, "mamba_ngroups": 2, "mamba_d_ssm": 64},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 20, "linear_value_head_dim": 28},
    **{"linear_conv_kernel_dim": 5, "linear_num_heads": 6, "linear_head_dim": 20, "short_conv_kernel_size": 5},
    **{"kv_lora_rank": 24, "qk_nope_head_dim": 12, "v_head_dim": 14, "lru_width": 56, "conv1d_width": 5},
    **{"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16, "conv_kernel_size": 5},
}
_BY_TURNS = {"layer_types": ["linear_attention", "full_attention"] * 2}
_LATENT = {"num_key_value_heads": 4, "head_dim": None, "qk_rope_head_dim": 8}
_SPARSE = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
_SPARSE |= {"indexer_compress_ratio": 4}
_OWN = {
    "bailing_hybrid": {**_LATENT, "head_dim": 20, **_BY_TURNS},
    "bamba": {"attn_layer_indices": [1]},
    "glm5_next_text": {**_LATENT, "qk_rope_head_dim": 0, "q_lora_rank": 8},
    "granitemoehybrid": _BY_TURNS,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {**_LATENT, **_BY_TURNS},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 6},
    "qwen4_exp_text": _SPARSE,
    "qwen4_moe_text": _SPARSE,
    "qwen4_text": _SPARSE,
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1, "head_dim": None},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "head_dim": None},
    "zaya": {"cca_time0": 3, "cca_time1": 4},
}


def tiny_fields(model_type, **more):
    """What a config.json would hold, with nothing that the class works out itself."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} lacks {model_type}")
    declared = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[model_type])}
    fields = {name: value for name, value in _SIZES.items() if name in declared} | _OWN.get(model_type, {}) | more
    return {"model_type": model_type, **{name: value for name, value in fields.items() if value is not None}}
