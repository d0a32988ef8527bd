"""Bytes of cache for one layer on one tensor-parallel rank."""

import math
from dataclasses import dataclass

from prelayer._checks import show
from prelayer.config.schema import EngineConfig
from prelayer.models.recurrent import Recurrent, Setup, State
from prelayer.models.table import ROWS

MAMBA_FAMILIES = {name: row.state for row in ROWS.values() for name in row.architectures if row.state}
_ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True)
class PageSizes:
    block_size: int
    attention_bytes_per_token: int
    mamba_page_bytes: int  # before padding

    @property
    def attention_page_bytes(self) -> int:
        return self.block_size * self.attention_bytes_per_token

    @property
    def padding_bytes(self) -> int:
        return self.attention_page_bytes - self.mamba_page_bytes

    @property
    def padding_percent(self) -> float:
        return 100 * self.padding_bytes / self.mamba_page_bytes


def page_sizes(config: EngineConfig) -> PageSizes | None:
    """None unless the model is a hybrid whose pages the rules have aligned."""
    if not is_hybrid(config) or not config.use_v1 or config.cache_config.block_size is None:
        return None
    return PageSizes(config.cache_config.block_size, attention_bytes_per_token(config), mamba_page_bytes(config))


def is_hybrid(config: EngineConfig) -> bool:
    family = MAMBA_FAMILIES.get(config.model_config.architecture or "")
    return family is not None and family.attention_head_size is not None


def state_shapes(config: EngineConfig) -> list[State]:
    """The shape and dtype of each recurrent state, the conv state first."""
    model, cache, family = config.model_config, config.cache_config, _family(config)
    if cache.mamba_cache_dtype == "float32" and not family.float32_cache:
        raise ValueError(f"mamba_cache_dtype is float32, which {model.architecture} cannot use; expected auto")
    conv = model.dtype if cache.mamba_cache_dtype == "auto" else cache.mamba_cache_dtype
    ssm = conv if cache.mamba_ssm_cache_dtype == "auto" else cache.mamba_ssm_cache_dtype
    setup = Setup(config.parallel_config.tensor_parallel_size, config.num_speculative_tokens, conv, ssm)
    return family.states(model.hf_text_config, setup)


def mamba_page_bytes(config: EngineConfig) -> int:
    return sum(math.prod(state.shape) * _element_bytes(state.dtype) for state in state_shapes(config))


def attention_bytes_per_token(config: EngineConfig) -> int:
    model, dtype = config.model_config, config.cache_config.cache_dtype
    if (head_size := _family(config).attention_head_size) is None:
        raise ValueError(f"architecture is {show(model.architecture)}, which has no attention layers")
    hf = model.hf_text_config
    heads = hf.get_int("num_key_value_heads") or hf.need_int("num_attention_heads")
    heads_per_rank = max(1, heads // config.parallel_config.tensor_parallel_size)
    return 2 * heads_per_rank * head_size(hf) * _element_bytes(model.dtype if dtype == "auto" else dtype)


def _family(config: EngineConfig) -> Recurrent:
    name = config.model_config.architecture
    if name is None or name not in MAMBA_FAMILIES:
        raise ValueError(f"architecture is {show(name)}, whose state shapes are unknown; add it to MAMBA_FAMILIES")
    return MAMBA_FAMILIES[name]


def _element_bytes(dtype: str) -> int:
    return 1 if dtype.startswith("fp8") else _ELEMENT_BYTES[dtype]
