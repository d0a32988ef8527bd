"""Checks the dense positions and deltas that callers hand in."""

import numbers
from typing import Any

import torch
from torch import Tensor

from prelayer._checks import INT32_MAX, INT32_MIN, MAX_DIMS, bounded, raise_if_out_of_memory, show
from prelayer.positions.spans import from_word, to_word

_FLOAT_MAX = 2**31 - 128  # the last float32 within int32


def checked_positions(positions: Any) -> Tensor:
    """[dims, n] on the CPU, as int64 or float32, with the same values."""
    try:
        dense = torch.as_tensor(positions, device="cpu").detach()
        if dense.is_floating_point() and isinstance(positions, list | tuple):
            dense = torch.tensor(positions, dtype=torch.float64, device="cpu")
            dense = dense if dense.numel() else dense.long()
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise_if_out_of_memory(error)
        raise TypeError(f"positions must be a [dims, n] array of numbers, got {show(positions)}") from error
    if dense.dim() != 2 or not 1 <= dense.size(0) <= MAX_DIMS or dense.size(1) > INT32_MAX:
        raise ValueError(f"positions must have shape [1 to {MAX_DIMS} dims, n], got {list(dense.shape)}")
    if dense.dtype == torch.bool or dense.is_complex() or dense.layout != torch.strided:
        raise TypeError(f"positions must be a dense tensor of real numbers, got {dense.dtype}, {dense.layout}")

    result = dense.float() if dense.is_floating_point() else dense.long()
    if dense.numel() == 0:
        return result
    for extreme in (value.item() for value in result.aminmax()):
        if not INT32_MIN <= extreme <= INT32_MAX:
            raise ValueError(f"positions must lie within the range of int32, got {extreme}")
    if dense.dtype == torch.float64 and (inexact := result != dense).any():
        raise ValueError(f"positions must be exact in float32, got {dense[inexact][0].item()}")
    return result


def checked_delta(delta: Any, fractional: bool) -> int | float:
    """A number, or a tensor or array that holds one, as an int or as a float that is exact in float32."""
    if type(delta) is int and not fractional:
        return bounded("delta", delta, INT32_MIN)
    if hasattr(delta, "shape") and all(size == 1 for size in delta.shape):
        delta = delta.item()
    if isinstance(delta, bool) or not isinstance(delta, numbers.Real):
        raise TypeError(f"delta must be one number, got {show(delta)}")
    if not INT32_MIN <= delta <= (_FLOAT_MAX if fractional else INT32_MAX):  # type: ignore[operator]
        raise ValueError(f"delta must lie within the range of int32, got {show(delta)}")
    if fractional:
        return from_word(to_word(float(delta)), True)
    return bounded("delta", round(delta) if delta % 1 == 0 else delta, INT32_MIN)
