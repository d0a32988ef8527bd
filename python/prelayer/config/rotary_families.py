"""How each model type rotates, and the values that transformers assumes for fields that its config leaves out."""

from typing import Any, NamedTuple


class Family(NamedTuple):
    hidden_size: int
    num_attention_heads: int
    max_position_embeddings: int
    rope_theta: float
    head_dim: int | None = None  # None: hidden_size // num_attention_heads
    partial_rotary_factor: float | None = None  # None: the model ignores that field
    pairing: str = "halves"
    section_layout: str | None = None  # None: one position axis
    mrope_section: tuple[int, ...] | None = None


_QWEN2_VL: dict[str, Any] = {"section_layout": "chunked", "mrope_section": (16, 24, 24)}
_QWEN3_VL: dict[str, Any] = {"section_layout": "interleaved", "mrope_section": (24, 20, 20)}
_QWEN3_5: dict[str, Any] = {"section_layout": "interleaved", "mrope_section": (11, 11, 10)}
_GLM: dict[str, Any] = {"section_layout": "chunked", "mrope_section": (8, 12, 12)}

FAMILIES = {
    "cohere": Family(8192, 64, 8192, 5e5, pairing="adjacent"),
    "gemma": Family(3072, 16, 8192, 1e4, 256),
    "gemma2": Family(2304, 8, 8192, 1e4, 256),
    "gemma3": Family(2304, 8, 131072, 1e6, 256),
    "glm": Family(4096, 32, 131072, 1e4, 128, 0.5, "adjacent"),
    "glm4": Family(4096, 32, 131072, 1e4, 128, 0.5, "adjacent"),
    "glm4_moe": Family(4096, 96, 131072, 1e4, None, 0.5),
    "gpt_neox": Family(6144, 64, 2048, 1e4, None, 0.25),
    "gpt_oss": Family(2880, 64, 131072, 1.5e5, 64),
    "granite": Family(4096, 32, 2048, 1e4),
    "llama": Family(4096, 32, 2048, 1e4),
    "mistral": Family(4096, 32, 131072, 1e4),
    "mixtral": Family(4096, 32, 131072, 1e6),
    "olmo2": Family(4096, 32, 2048, 1e4),
    "phi": Family(2048, 32, 2048, 1e4, None, 0.5),
    "phi3": Family(3072, 32, 4096, 1e4, None, 1.0),
    "qwen2": Family(4096, 32, 32768, 1e4),
    "qwen2_moe": Family(2048, 16, 32768, 1e4),
    "qwen3": Family(4096, 32, 32768, 1e4, 128),
    "qwen3_moe": Family(2048, 32, 32768, 1e4),
    "qwen3_next": Family(2048, 16, 32768, 1e4, 256, 0.25),
    "smollm3": Family(2048, 16, 32768, 2e6),
    "stablelm": Family(2560, 32, 4096, 1e4, None, 0.25),
    "starcoder2": Family(3072, 24, 4096, 1e4),
    # Several position axes.
    "cohere_compass": Family(8192, 64, 8192, 1e4, **_QWEN3_VL),
    "cosmos3_edge": Family(2048, 16, 131072, 1e8, 128, **_QWEN3_VL),
    "cosmos3_omni": Family(4096, 32, 128000, 5e5, 128, **_QWEN3_VL),
    "ernie4_5_vl_moe": Family(2560, 20, 131072, 5e5, None, None, "adjacent", "alternating", (22, 22, 20)),
    "glm46v": Family(4096, 32, 32768, 1e4, None, 1.0, "adjacent", **_GLM),
    "glm4v": Family(4096, 32, 32768, 1e4, None, 1.0, "adjacent", **_GLM),
    "glm4v_moe": Family(4096, 96, 65536, 1e4, None, 0.5, **_GLM),
    "glm_image": Family(4096, 32, 131072, 1e4, None, 1.0, **_GLM),
    "glm_ocr": Family(1024, 16, 131072, 1e4, None, 1.0, "adjacent", **_GLM),
    "hunyuan_vl": Family(4096, 32, 2048, 1e4, section_layout="channels"),
    "hy_v4_vl": Family(6144, 64, 262144, 1e4, 64, None, "adjacent_to_halves", "interleaved", (12, 10, 10)),
    "minicpmv4_7": Family(4096, 16, 32768, 1e4, 256, 0.25, **_QWEN3_5),
    "neomme": Family(1024, 16, 16384, 1e4, 64, 1.0, section_layout="interleaved"),
    "paddleocr_vl": Family(1024, 16, 131072, 5e5, 128, **_QWEN2_VL),
    "qwen2_5_omni": Family(3584, 28, 32768, 1e6, **_QWEN2_VL),
    "qwen2_5_vl": Family(8192, 64, 32768, 1e6, **_QWEN2_VL),
    "qwen2_vl": Family(8192, 64, 32768, 1e6, **_QWEN2_VL),
    "qwen3_5": Family(4096, 16, 32768, 1e4, 256, 0.25, **_QWEN3_5),
    "qwen3_5_moe": Family(2048, 16, 32768, 1e4, 256, 0.25, **_QWEN3_5),
    "qwen3_omni_moe": Family(2048, 28, 32768, 1e6, **_QWEN3_VL),
    "qwen3_vl": Family(4096, 32, 128000, 5e5, 128, **_QWEN3_VL),
    "qwen3_vl_moe": Family(2048, 16, 128000, 5e5, **_QWEN3_VL),
    "qwen4": Family(2048, 16, 32768, 1e4, 256, 1.0, **_QWEN3_5),
    "qwen4_exp": Family(2048, 16, 32768, 1e4, 256, 1.0, **_QWEN3_5),
    "qwen4_moe": Family(2048, 16, 32768, 1e4, 256, 1.0, **_QWEN3_5),
}

# The scaling of a config that names none.
DEFAULT_SCALINGS = {
    "gpt_oss": {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
}

# Older names of scalings. phi3's "yarn" is one too, but only there.
SCALING_ALIASES = {"mrope": "default", "su": "longrope", "xdrope": "dynamic"}
