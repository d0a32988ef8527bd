"""Puts the ops under autograd, forward mode, torch.func, autocast and the ONNX exporter.

`torch.library.register_autograd` covers backward mode alone, and leaves the other derivatives silently zero.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from prelayer._torch import below_autograd, in_func_transform, may_have_tangents
from prelayer.ops.direct import entry
from prelayer.ops.schemas import arguments_of, with_defaults

_LIBRARY = torch.library.Library("prelayer", "IMPL")


def needing_gradient(arguments: Sequence[Any]) -> int | None:
    """The index of the first that does."""
    if torch.is_grad_enabled():
        for i, value in enumerate(arguments):
            if isinstance(value, Tensor) and value.requires_grad:
                return i
    return None


def having_tangent(arguments: Sequence[Any]) -> int | None:
    if may_have_tangents():
        for i, value in enumerate(arguments):
            if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
                return i
    return None


def is_exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_tracing_for_onnx() -> bool:
    """The older exporter records an op before any of its kernels runs."""
    return torch.jit.is_tracing() and is_exporting_onnx()  # type: ignore[attr-defined]


def register_functional(
    name: str,
    decomposition: Callable[..., Any],
    recorded: Callable[..., Any] | None = None,
    decomposes: Callable[..., bool] = lambda *arguments: False,
) -> None:
    """`recorded(kernel, *arguments)` calls the kernel inside an autograd.Function. All else that needs a derivative
    takes the decomposition, as do arguments for which `decomposes` is true.
    """
    op = getattr(torch.ops.prelayer, name).default

    def under_autograd(keys: Any, *given: Any) -> Any:
        arguments = with_defaults(name, given)
        if having_tangent(given) is not None or decomposes(*arguments) or is_exporting_onnx():
            return decomposition(*arguments)
        kernel = functools.partial(below_autograd, op, keys)
        if needing_gradient(given) is None:
            return kernel(*given)
        return decomposition(*arguments) if recorded is None or in_func_transform() else recorded(kernel, *arguments)

    _LIBRARY.impl(name, under_autograd, "Autograd", with_keyset=True)


def register_in_place(name: str, decomposition: Callable[..., None] | None = None) -> None:
    op, names = getattr(torch.ops.prelayer, name).default, list(arguments_of(name))
    direct = entry(name)  # which costs less than entering the dispatcher again

    def under_autograd(keys: Any, *given: Any) -> None:
        if is_exporting_onnx():
            if type(given[0]) is Tensor:  # the older exporter's, which would leave the op out
                raise RuntimeError(f"{name} works in place, so it cannot be exported to ONNX with dynamo=False")
            if decomposition is not None:
                return decomposition(*with_defaults(name, given))
        if (i := needing_gradient(given)) is not None:
            raise ValueError(f"{names[i]} needs gradients, which {name} cannot give: call it under torch.no_grad()")
        if (i := having_tangent(given)) is not None:
            raise ValueError(f"{names[i]} has a forward-mode tangent, which {name} cannot carry, as it works in place")
        if is_dynamo_compiling() or not direct(with_defaults(name, given)):
            below_autograd(op, keys, *given)

    _LIBRARY.impl(name, under_autograd, "Autograd", with_keyset=True)


def register_vmap_by(name: str, decomposition: Callable[..., Any]) -> None:
    _LIBRARY.impl(name, lambda *given: decomposition(*with_defaults(name, given)), "FuncTorchBatchedDecomposition")


def register_promotion(name: str, first: int, second: int) -> None:
    """Under autocast, those two arguments get the wider of their dtypes, as in `index_copy`."""
    op = getattr(torch.ops.prelayer, name).default

    def promoted(device_type: str, *given: Any) -> Any:
        arguments, a, b = list(given), given[first], given[second]
        if b is not None and a.is_floating_point() and b.is_floating_point():
            dtype = torch.promote_types(a.dtype, b.dtype)
            arguments[first], arguments[second] = a.to(dtype), b.to(dtype)
        with torch.autocast(device_type, enabled=False):
            return op(*arguments)

    for device_type in ("cpu", "cuda"):
        _LIBRARY.impl(name, functools.partial(promoted, device_type), f"Autocast{device_type.upper()}")
