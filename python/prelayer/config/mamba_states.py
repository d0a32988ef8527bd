"""The recurrent states of each Mamba family, for one layer on one tensor-parallel rank."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from prelayer.config.fields import HFConfig, hidden_per_head
from prelayer.config.schema import EngineConfig

# Values of a head size that stand for width // heads.
_DERIVED_HEAD_SIZES = {"mamba_d_head": (None, "auto"), "mamba_headdim": (None,)}


class State(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def _conv_dtype(config: EngineConfig) -> str:
    chosen = config.cache_config.mamba_cache_dtype
    return config.model_config.dtype if chosen == "auto" else chosen


def _ssm_dtype(config: EngineConfig) -> str:
    chosen = config.cache_config.mamba_ssm_cache_dtype
    return _conv_dtype(config) if chosen == "auto" else chosen


def _per_rank(config: EngineConfig, size: int, what: str) -> int:
    ranks = config.parallel_config.tensor_parallel_size
    if size % ranks:
        raise ValueError(f"tensor_parallel_size is {ranks}, which does not divide {what} ({size})")
    return size // ranks


def _expanded(hf: HFConfig) -> int:
    return hf.need_int("mamba_expand") * hf.need_int("hidden_size")


def _mamba2_width(hf: HFConfig) -> int:
    return hf.need_int("expand") * hf.need_int("hidden_size")


def _falcon_width(hf: HFConfig) -> int:
    return hf.get_int("mamba_d_ssm") or int(hf.need_number("mamba_expand") * hf.need_int("hidden_size"))


@dataclass(frozen=True)
class _Mamba2:
    """The names that a family gives to the sizes of a Mamba-2 layer."""

    width: Callable[[HFConfig], int] | None  # None: heads x head size
    groups: str | None = "mamba_n_groups"
    heads: str = "mamba_n_heads"
    head_size: str = "mamba_d_head"
    state_size: str = "mamba_d_state"
    kernel: str = "mamba_d_conv"

    def __call__(self, config: EngineConfig, hf: HFConfig) -> list[State]:
        heads, state_size = hf.need_int(self.heads), hf.need_int(self.state_size)
        width = self.width(hf) if self.width else heads * hf.need_int(self.head_size)
        derived = hf.get(self.head_size) in _DERIVED_HEAD_SIZES.get(self.head_size, ())
        if derived and width < heads:
            raise ValueError(f"{hf.label(self.heads)} is {heads}; expected at most the layer's width, {width}")
        head_size = width // heads if derived else hf.need_int(self.head_size)
        groups = hf.need_int(self.groups) if self.groups else 0
        if groups % (ranks := config.parallel_config.tensor_parallel_size):
            groups = ranks  # every rank gets a group of its own
        conv_width = _per_rank(config, width + 2 * groups * state_size, "the conv state's width")
        return [
            State((hf.need_int(self.kernel) - 1, conv_width), _conv_dtype(config)),
            State((_per_rank(config, heads, self.heads), head_size, state_size), _ssm_dtype(config)),
        ]


def _jamba(config: EngineConfig, hf: HFConfig) -> list[State]:
    width = _per_rank(config, _expanded(hf), "mamba_expand x hidden_size")
    return [
        State((hf.need_int("mamba_d_conv") - 1, width), _conv_dtype(config)),
        State((width, hf.need_int("mamba_d_state")), _ssm_dtype(config)),
    ]


def _qwen3_next(config: EngineConfig, hf: HFConfig) -> list[State]:
    key_heads, key_size = hf.need_int("linear_num_key_heads"), hf.need_int("linear_key_head_dim")
    value_heads, value_size = hf.need_int("linear_num_value_heads"), hf.need_int("linear_value_head_dim")
    rows = hf.need_int("linear_conv_kernel_dim") - 1 + config.num_speculative_tokens
    width = _per_rank(config, 2 * key_heads * key_size + value_heads * value_size, "the conv state's width")
    return [
        State((rows, width), _conv_dtype(config)),
        State((_per_rank(config, value_heads, "linear_num_value_heads"), key_size, value_size), _conv_dtype(config)),
    ]


def _lfm2(config: EngineConfig, hf: HFConfig) -> list[State]:
    width = _per_rank(config, hf.get_int("conv_dim") or hf.need_int("hidden_size"), "conv_dim")
    return [State((hf.need_int("conv_L_cache", low=2) - 1, width), _conv_dtype(config))]


def _minimax(config: EngineConfig, hf: HFConfig) -> list[State]:
    if config.cache_config.mamba_cache_dtype == "float32":
        raise ValueError("mamba_cache_dtype is float32, which MiniMax's linear attention cannot use; expected auto")
    heads, ranks = hf.need_int("num_attention_heads"), config.parallel_config.tensor_parallel_size
    if ranks > heads:
        raise ValueError(f"tensor_parallel_size is {ranks}; expected at most num_attention_heads, {heads}")
    return [State((heads // ranks, _head_size(hf), _head_size(hf)), _conv_dtype(config))]


def _head_size(hf: HFConfig) -> int:
    return hf.get_int("head_dim") or hf.get_int("hidden_size_per_head") or hidden_per_head(hf)


def _zamba2_head_size(hf: HFConfig) -> int:
    return hf.get_int("attention_head_dim") or hidden_per_head(hf, copies=2)


def _nemotron_head_size(hf: HFConfig) -> int:
    return hf.get_int("head_dim") or hf.get_int("attention_head_dim") or 128


@dataclass(frozen=True)
class Family:
    states: Callable[[EngineConfig, HFConfig], list[State]]
    attention_head_size: Callable[[HFConfig], int] | None = _head_size  # None: no attention, so not a hybrid
    prefix_caching: bool = False


_BAMBA = Family(_Mamba2(_expanded), prefix_caching=True)

MAMBA_FAMILIES: dict[str, Family] = {
    "BambaForCausalLM": _BAMBA,
    "GraniteMoeHybridForCausalLM": _BAMBA,
    "FalconH1ForCausalLM": Family(_Mamba2(_falcon_width), prefix_caching=True),
    "NemotronHForCausalLM": Family(
        _Mamba2(None, "n_groups", "mamba_num_heads", "mamba_head_dim", "ssm_state_size", "conv_kernel"),
        _nemotron_head_size,
        prefix_caching=True,
    ),
    "Zamba2ForCausalLM": Family(
        _Mamba2(_expanded, "mamba_ngroups", "n_mamba_heads", "mamba_headdim"), _zamba2_head_size, prefix_caching=True
    ),
    "Plamo2ForCausalLM": Family(_Mamba2(None, None, "mamba_num_heads", "hidden_size_per_head")),
    "Mamba2ForCausalLM": Family(
        _Mamba2(_mamba2_width, "n_groups", "num_heads", "head_dim", "state_size", "conv_kernel"),
        attention_head_size=None,
        prefix_caching=True,
    ),
    "JambaForCausalLM": Family(_jamba),
    "JambaForSequenceClassification": Family(_jamba),
    "Qwen3NextForCausalLM": Family(_qwen3_next),
    "Lfm2ForCausalLM": Family(_lfm2),
    "MiniMaxForCausalLM": Family(_minimax),
    "MiniMaxText01ForCausalLM": Family(_minimax),
    "MiniMaxM1ForCausalLM": Family(_minimax),
}
