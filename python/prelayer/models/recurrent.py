"""The states of each kind of recurrent layer, for one layer on one tensor-parallel rank."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from prelayer.models.fields import HFConfig, hidden_per_head


class State(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Setup(NamedTuple):
    """What an engine chooses."""

    ranks: int
    num_speculative_tokens: int
    conv_dtype: str
    ssm_dtype: str

    def share(self, size: int, what: str) -> int:
        if size % self.ranks:
            raise ValueError(f"tensor_parallel_size is {self.ranks}, which does not divide {what} ({size})")
        return size // self.ranks


def _head_size(hf: HFConfig) -> int:
    return hf.get_int("head_dim") or hf.get_int("hidden_size_per_head") or hidden_per_head(hf)


@dataclass(frozen=True)
class Recurrent:
    states: Callable[[HFConfig, Setup], list[State]]
    attention_head_size: Callable[[HFConfig], int] | None = _head_size  # None: no attention, so not a hybrid
    prefix_caching: bool = False
    float32_cache: bool = True  # mamba_cache_dtype may be float32


def _expanded(hf: HFConfig, name: str = "mamba_expand") -> int:
    return int(hf.need_number(name) * hf.need_int("hidden_size"))


@dataclass(frozen=True)
class _Mamba2:
    """The names that a model gives to the sizes of a Mamba-2 layer."""

    width: Callable[[HFConfig], int] | None  # None: heads x head size
    groups: str | None = "mamba_n_groups"
    heads: str = "mamba_n_heads"
    head_size: str = "mamba_d_head"
    state_size: str = "mamba_d_state"
    kernel: str = "mamba_d_conv"

    def __call__(self, hf: HFConfig, setup: Setup) -> list[State]:
        heads, state_size = hf.need_int(self.heads), hf.need_int(self.state_size)
        width = self.width(hf) if self.width else heads * hf.need_int(self.head_size)
        derived = self.width is not None and hf.get(self.head_size) in (None, "auto")
        if derived and width < heads:
            raise ValueError(f"{hf.label(self.heads)} is {heads}; expected at most the layer's width, {width}")
        head_size = width // heads if derived else hf.need_int(self.head_size)
        groups = hf.need_int(self.groups) if self.groups else 0
        if groups % setup.ranks:
            groups = setup.ranks  # every rank gets a group of its own
        conv_width = setup.share(width + 2 * groups * state_size, "the conv state's width")
        return [
            State((hf.need_int(self.kernel) - 1, conv_width), setup.conv_dtype),
            State((setup.share(heads, self.heads), head_size, state_size), setup.ssm_dtype),
        ]


def _jamba(hf: HFConfig, setup: Setup) -> list[State]:
    width = setup.share(_expanded(hf), "mamba_expand x hidden_size")
    return [
        State((hf.need_int("mamba_d_conv") - 1, width), setup.conv_dtype),
        State((width, hf.need_int("mamba_d_state")), setup.ssm_dtype),
    ]


def _gated_delta(hf: HFConfig, setup: Setup) -> list[State]:
    key_heads, key_size = hf.need_int("linear_num_key_heads"), hf.need_int("linear_key_head_dim")
    value_heads, value_size = hf.need_int("linear_num_value_heads"), hf.need_int("linear_value_head_dim")
    rows = hf.need_int("linear_conv_kernel_dim") - 1 + setup.num_speculative_tokens
    width = setup.share(2 * key_heads * key_size + value_heads * value_size, "the conv state's width")
    return [
        State((rows, width), setup.conv_dtype),
        State((setup.share(value_heads, "linear_num_value_heads"), key_size, value_size), setup.conv_dtype),
    ]


def _short_conv(hf: HFConfig, setup: Setup) -> list[State]:
    width = setup.share(hf.get_int("conv_dim") or hf.need_int("hidden_size"), "conv_dim")
    return [State((hf.need_int("conv_L_cache", low=2) - 1, width), setup.conv_dtype)]


def _lightning(hf: HFConfig, setup: Setup) -> list[State]:
    if setup.ranks > (heads := hf.need_int("num_attention_heads")):
        raise ValueError(f"tensor_parallel_size is {setup.ranks}; expected at most num_attention_heads, {heads}")
    return [State((heads // setup.ranks, _head_size(hf), _head_size(hf)), setup.conv_dtype)]


BAMBA = Recurrent(_Mamba2(_expanded), prefix_caching=True)
FALCON_H1 = Recurrent(_Mamba2(lambda hf: hf.get_int("mamba_d_ssm") or _expanded(hf)), prefix_caching=True)
NEMOTRON_H = Recurrent(
    _Mamba2(None, "n_groups", "mamba_num_heads", "mamba_head_dim", "ssm_state_size", "conv_kernel"),
    lambda hf: hf.get_int("head_dim") or hf.get_int("attention_head_dim") or 128,
    prefix_caching=True,
)
ZAMBA2 = Recurrent(
    _Mamba2(_expanded, "mamba_ngroups", "n_mamba_heads", "mamba_headdim"),
    lambda hf: hf.get_int("attention_head_dim") or hidden_per_head(hf, copies=2),
    prefix_caching=True,
)
PLAMO2 = Recurrent(_Mamba2(None, None, "mamba_num_heads", "hidden_size_per_head"))
MAMBA2 = Recurrent(
    _Mamba2(lambda hf: _expanded(hf, "expand"), "n_groups", "num_heads", "head_dim", "state_size", "conv_kernel"),
    None,
    prefix_caching=True,
)
JAMBA = Recurrent(_jamba)
GATED_DELTA = Recurrent(_gated_delta)
SHORT_CONV = Recurrent(_short_conv)
LIGHTNING = Recurrent(_lightning, float32_cache=False)
