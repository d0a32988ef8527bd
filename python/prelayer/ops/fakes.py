"""What the fakes share. Each check compares devices with `anchor`'s.

That is not only for tracing: a single meta tensor sends a real call to the fake, which would do nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from prelayer._torch import pin_overlapping_inputs, schema_arguments
from prelayer.ops import library  # noqa: F401  (defines the ops)


@functools.cache
def defaults_of(name: str) -> dict[str, Any]:
    """Every argument of an op, in order."""
    return {a.name: a.default_value for a in schema_arguments(getattr(torch.ops.prelayer, name).default)}


def with_defaults(name: str, given: Sequence[Any]) -> tuple[Any, ...]:
    """The dispatcher leaves out trailing arguments that have their defaults."""
    return *given, *tuple(defaults_of(name).values())[len(given) :]


def register_fake(name: str, fake: Callable[..., Any]) -> None:
    """`fake` gets every argument of the op's schema by name, so it need name only those that it reads."""
    defaults = defaults_of(name)
    written = [a.name for a in schema_arguments(getattr(torch.ops.prelayer, name).default) if a.is_write]

    @torch.library.register_fake(f"prelayer::{name}")
    def _(*args: Any, **kwargs: Any) -> Any:
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        if tensors := [given[each] for each in written if given[each] is not None]:
            pin_overlapping_inputs(tensors)
        return fake(**given)


def check_device(anchor: Tensor, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.device != anchor.device:
            raise ValueError(f"{name} is on device {tensor.device}, but the op writes to {anchor.device}")


def check_rank(anchor: Tensor, rank: int, **tensors: Tensor) -> None:
    check_device(anchor, **tensors)
    for name, tensor in tensors.items():
        if tensor.dim() != rank:
            raise ValueError(f"{name} must have {rank} dimensions, got shape {list(tensor.shape)}")


def check_indices(anchor: Tensor, **vectors: Tensor) -> None:
    check_rank(anchor, 1, **vectors)
    for name, vector in vectors.items():
        if vector.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} must have dtype int32 or int64, got {vector.dtype}")
