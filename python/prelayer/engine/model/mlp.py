"""Feed-forward blocks with a fused activation. A block's `forward` is first run on names, to see what it computes."""

import functools
import re
from collections.abc import Callable
from types import SimpleNamespace

from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import GELUTanh, SiLUActivation

from prelayer.engine.model import kernels
from prelayer.patching.classes import is_just, is_stock

Layer = Callable[[Tensor], Tensor]

# last(activation(first(x))*up(x)), or the same without up
_FORMULA = re.compile(r"(\w+)\((\w+)\((\w+)\(x\)\)(?:\*(\w+)\(x\))?\)")


def faster_forward(block: nn.Module) -> Callable[..., Tensor] | None:
    """None for a block that does anything more, such as a clamp, a scale or a look at its own settings."""
    if not type(block).__name__.endswith("MLP"):
        return None
    children = dict(block.named_children())
    if not (found := _FORMULA.fullmatch(_formula(type(block).forward, tuple(children)))):
        return None
    last, activation, first, up = (*(children[name] for name in found.groups("")[:3]), children.get(found[4]))
    if up is not None and (_is_tanh_gelu(activation) or is_just(activation, nn.SiLU, SiLUActivation)):
        inner = functools.partial(_gated, _is_tanh_gelu(activation), activation, first, up)
    elif up is None and _is_tanh_gelu(activation) and isinstance(first, nn.Linear) and is_just(first, nn.Linear):
        inner = functools.partial(_with_gelu, activation, first)
    else:
        return None
    return functools.partial(_forward, block, last, inner)


def _is_tanh_gelu(module: nn.Module) -> bool:
    if not is_just(module, GELUTanh) or not isinstance(act := module.act, functools.partial):
        return False
    return (act.func, act.args, act.keywords) == (functional.gelu, (), {"approximate": "tanh"})


def _forward(block: nn.Module, last: Layer, inner: Layer, *args: Tensor, **kwargs: object) -> Tensor:
    return last(inner(*args)) if len(args) == 1 and not kwargs else type(block).forward(block, *args, **kwargs)


def _gated(is_gelu: bool, activation: Layer, first: Layer, up: Layer, x: Tensor) -> Tensor:
    gate, values = first(x), up(x)
    return activation(gate) * values if (out := kernels.act_and_mul(is_gelu, gate, values)) is None else out


def _with_gelu(activation: Layer, first: nn.Linear, x: Tensor) -> Tensor:
    out = None if first.bias is None else kernels.linear_gelu(x, first.weight, first.bias)
    return activation(first(x)) if out is None else out


class _Term:
    def __init__(self, text: str) -> None:
        self.text = text

    def __mul__(self, other: "_Term") -> "_Term":
        return _Term(f"{self.text}*{other.text}")

    def __call__(self, argument: "_Term") -> "_Term":
        return _Term(f"{self.text}({argument.text})")

    def __bool__(self) -> bool:
        raise TypeError("a term has no value to branch on")


@functools.cache
def _formula(forward: Callable[..., _Term], names: tuple[str, ...]) -> str:
    if not is_stock(forward) or hasattr(forward, "__wrapped__"):
        return ""
    try:
        return str(forward(SimpleNamespace(**{name: _Term(name) for name in names}), _Term("x")).text)
    except Exception:  # whatever a term or the namespace lacks, the block has another form
        return ""
