"""What the in-place calls check in Python. The ops check the rest."""

import numbers
from typing import Any

from torch import Tensor

from prelayer._checks import bounded, show
from prelayer.ops.sharding import is_distributed


def refuse_gradients(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {show(tensor)}")
        if tensor.requires_grad:
            raise ValueError(f"{name} needs gradients, which an in-place rotation cannot give: call the module instead")


def name_stray_dtensor(q: Tensor, **others: Any) -> None:
    for name, value in others.items():
        if is_distributed(value) and not is_distributed(q):
            raise TypeError(f"{name} is a DTensor, but q is not, so nothing tells how q is sharded") from None


def name_wrong_type(**arguments: Any) -> None:
    """Names an argument that torch could not convert, which it reports as a RuntimeError."""
    for name, value in arguments.items():
        if name in ("q", "k", "qkv") and is_distributed(value):
            raise TypeError(
                f"{name} is a DTensor, but an in-place call takes a rank's own shard: use to_local()"
            ) from None
        if name in ("eps", "norm_offset"):
            if not isinstance(value, numbers.Real):
                raise TypeError(f"{name} must be a number, got {show(value)}") from None
        elif name.startswith("num_"):
            bounded(name, value, 0)
        elif not isinstance(value, Tensor) and (value is not None or not name.endswith(("_norm", "_scale"))):
            raise TypeError(f"{name} must be a tensor, got {show(value)}") from None
