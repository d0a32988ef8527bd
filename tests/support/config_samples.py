"""Small model configs, with sizes chosen so that the expected values can be worked out on paper."""

from prelayer.config import load_config

BASE = {"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 1000, "dtype": "bfloat16"}


def model(architecture, **fields):
    return {"architectures": [architecture], **BASE, **fields}


def without(config, *names):
    return {name: value for name, value in config.items() if name not in names}


def hf(config, **options):
    return load_config(config, **options).model_config.hf_config


LLAMA = model("LlamaForCausalLM", model_type="llama")
DEEPSEEK = model("DeepseekV32ForCausalLM", index_topk=8)
GTE = model("GteNewModel", model_type="new", hidden_act="gelu", rope_theta=500)
SNOWFLAKE = {**GTE, "architectures": ["GteModel"], "model_type": "gte"}
JINA = model(
    "XLMRobertaModel",
    model_type="xlm-roberta",
    auto_map={"AutoConfig": "someone/code--settings.XLMRobertaFlashConfig"},
    position_embedding_type="rotary",
    rotary_emb_base=300,
)
NOMIC = {
    "architectures": ["NomicBertModel"],
    "model_type": "nomic_bert",
    "activation_function": "swiglu",
    **dict.fromkeys(["mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias", "rotary_emb_interleaved"], False),
    **{"n_embd": 64, "n_head": 4, "n_inner": 96, "n_layer": 3, "n_positions": 4000, "layer_norm_epsilon": 1e-7},
    **{"max_trained_positions": 500, "rotary_emb_base": 700, "rotary_emb_fraction": 0.55, "rotary_scaling_factor": 2},
}
RERANKER = model("Qwen3ForSequenceClassification", is_original_qwen3_reranker=True, classifier_from_token=["a", "b"])
NEMOTRON_VL = model("LlamaNemotronVLModel", llm_config=LLAMA, vision_config={"patch_size": 14})
COLQWEN = {
    "architectures": ["ColQwen3_5"],
    "model_type": "qwen3_5",
    "text_config": {},
    "retrieval_attention_contract": "causal",
}
SHIELD = model("ShieldGemma2ForImageClassification", text_config={"vocab_size": 9})
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 500}
SENTENCE_BERT = {"max_seq_length": 3000, "do_lower_case": False}

_MAMBA = {"num_key_value_heads": 2, "mamba_expand": 2, "mamba_d_state": 32, "mamba_d_conv": 4}
_BAMBA = {**_MAMBA, "mamba_n_groups": 1, "mamba_n_heads": 8, "mamba_chunk_size": 50}
_SHORT_NAMES = {"n_groups": 2, "conv_kernel": 3, "chunk_size": 50}
_MINIMAX = ("MiniMaxForCausalLM", "MiniMaxText01ForCausalLM", "MiniMaxM1ForCausalLM")
MAMBA2 = model("Mamba2ForCausalLM", **_SHORT_NAMES, expand=2, num_heads=8, head_dim=16, state_size=32)
HYBRIDS = {
    config["architectures"][0].removesuffix("ForCausalLM"): config
    for config in [
        model("BambaForCausalLM", **_BAMBA),
        model("GraniteMoeHybridForCausalLM", **_BAMBA, mamba_d_head="auto"),
        model("FalconH1ForCausalLM", **_BAMBA, mamba_d_ssm=96, mamba_d_head=12),
        model("NemotronHForCausalLM", **_SHORT_NAMES, mamba_num_heads=8, mamba_head_dim=10, ssm_state_size=32),
        model("Zamba2ForCausalLM", **_MAMBA, mamba_ngroups=1, n_mamba_heads=4, chunk_size=50),
        model("Plamo2ForCausalLM", **_MAMBA, mamba_num_heads=6, hidden_size_per_head=8),
        model("JambaForCausalLM", **_MAMBA),
        model("JambaForSequenceClassification", **_MAMBA),
        model(
            "Qwen3NextForCausalLM",
            **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4},
            **{"linear_key_head_dim": 24, "linear_value_head_dim": 40, "head_dim": 8},
        ),
        model("Lfm2ForCausalLM", conv_L_cache=3),
        *(model(name, num_key_value_heads=1) for name in _MINIMAX),
    ]
}
BAMBA = HYBRIDS["Bamba"]
EVERY_RULE = [
    *(LLAMA, DEEPSEEK, GTE, SNOWFLAKE, JINA, NOMIC, RERANKER, MAMBA2, *HYBRIDS.values()),
    *map(model, ["Gemma3TextModel", "GptOssForCausalLM", "JinaVLForRanking", "FalconMambaForCausalLM"]),
    *(NEMOTRON_VL, COLQWEN, SHIELD, model("LlamaBidirectionalModel", pooling="avg"), model("JinaForRanking")),
    *(model("VoyageQwen3BidirectionalEmbedModel", num_labels=3), model("EmbeddingGemma2Model")),
    *map(model, ["Qwen2ForProcessRewardModel", "Qwen2ForRewardModel"]),
]
