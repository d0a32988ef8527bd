"""Checks that the fakes share. Each compares devices with `anchor`'s.

That is not only for tracing: a single meta tensor sends a real call to the fake, which would do nothing.
"""

import torch
from torch import Tensor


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
