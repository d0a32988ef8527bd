"""Feed-forward blocks with a fused activation. A block's `forward` is first run on names, to see what it computes."""

import functools
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import GELUTanh, SiLUActivation

from prelayer.integrations.transformers.generation import fused
from prelayer.patching.classes import is_just, is_stock

# last(activation(first(x))*up(x)), or the same without up
_FORMULA = re.compile(r"(\w+)\((\w+)\((\w+)\(x\)\)(?:\*(\w+)\(x\))?\)")


def faster_forward(block: nn.Module) -> Callable[..., Any] | None:
    """None for a block that does anything more, such as a clamp, a scale or a look at its own settings."""
    if not type(block).__name__.endswith("MLP"):
        return None
    children: dict[Any, Any] = dict(block.named_children())
    if not (found := _FORMULA.fullmatch(_formula(type(block).forward, tuple(children)))):
        return None
    last, activation, first, up = map(children.get, found.groups())
    if up is not None and is_just(activation, nn.SiLU, SiLUActivation):
        inner = functools.partial(_gated, activation, first, up)
    elif up is None and _is_tanh_gelu(activation) and is_just(first, nn.Linear):
        inner = functools.partial(_with_gelu, activation, first)
    else:
        return None
    return functools.partial(_forward, block, last, inner)


def _is_tanh_gelu(module: Any) -> bool:
    if not is_just(module, GELUTanh) or not isinstance(act := module.act, functools.partial):
        return False
    return (act.func, act.args, act.keywords) == (functional.gelu, (), {"approximate": "tanh"})


def _forward(block: nn.Module, last: Any, inner: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    return last(inner(*args)) if len(args) == 1 and not kwargs else type(block).forward(block, *args, **kwargs)


def _gated(activation: Any, first: Any, up: Any, x: Tensor) -> Any:
    gate, values = first(x), up(x)
    return activation(gate) * values if (out := fused.silu_times(gate, values)) is None else out


def _with_gelu(activation: Any, first: Any, x: Tensor) -> Any:
    out = None if first.bias is None else fused.linear_gelu(x, first.weight, first.bias)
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
def _formula(forward: Any, names: tuple[str, ...]) -> str:
    if not is_stock(forward) or hasattr(forward, "__wrapped__"):
        return ""
    try:
        return str(forward(SimpleNamespace(**{name: _Term(name) for name in names}), _Term("x")).text)
    except Exception:  # whatever a term or the namespace lacks, the block has another form
        return ""
