"""Tells from their shapes how positions, q and k line up."""

import warnings

from torch import Tensor
from torch.compiler import is_compiling

from prelayer._checks import show


def line_up(
    positions: Tensor,
    q: Tensor,
    k: Tensor | None,
    heads_first: bool | None,
    num_dims: int,
    head_size: int,
    any_width: bool,
) -> tuple[Tensor, bool]:
    """`positions` as the ops take them, and whether heads come before tokens. `any_width` frees a head's size."""
    for name, value in (("positions", positions), ("q", q), ("k", q if k is None else k)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {show(value)}")
    rank = positions.dim()
    if q.dim() == 4 or (q.dim() == 3 and not heads_first and _is_flat_batch(positions, q, k, head_size, any_width)):
        if rank == 1:
            positions = positions[None, None]
        elif rank == 2:  # [batch, n] as in transformers, unless only [dims, n] fits
            only_dims_fit = num_dims > 1 and q.size(0) == 1 and positions.size(0) == num_dims
            positions = positions[:, None] if only_dims_fit else positions[None]
        if heads_first is None and q.dim() == 4 and rank:
            heads_first = _has_heads_first(positions.size(-1), q, k)
    if positions.dim() > 1 and positions.size(0) != num_dims and positions.size(0) != 1:
        raise ValueError(f"positions has shape {list(positions.shape)}, but this model has {num_dims} position axes")
    return positions, bool(heads_first)


def _is_flat_batch(positions: Tensor, q: Tensor, k: Tensor | None, head_size: int, any_width: bool) -> bool:
    """[batch, n, heads * head_dim], and not [n, heads, head_dim]."""
    if positions.dim() not in (1, 2):
        return True
    is_one_head = q.size(2) == head_size or (any_width and q.size(2) % head_size != 0)
    if is_one_head and positions.size(-1) == q.size(0):
        return False
    if any_width and not is_one_head and positions.size(-1) == q.size(0):  # its rows may be wide heads
        if k is not None and (k.dim() == 2 or (k.dim() == 3 and k.size(1) != q.size(1))):
            return False
        if q.size(1) != q.size(0) and not is_compiling():
            warnings.warn(
                f"q has heads of {q.size(2)}, a multiple of head_size {head_size}. With as many tokens as heads, it "
                f"would be read as [batch, n, heads * {head_size}]: make the Rotary with head_size={q.size(2)}",
                stacklevel=5,
            )
    return positions.size(-1) == q.size(1) and (positions.dim() == 2 or any_width or not is_one_head)


def _has_heads_first(num_tokens: int, q: Tensor, k: Tensor | None) -> bool:
    tensors = [q] if k is None or k.dim() != 4 else [q, k]
    for x in tensors:
        if x.size(1) != num_tokens:
            return True
    for x in tensors:
        if x.size(2) != num_tokens:
            return False
    if num_tokens > 1:
        raise ValueError(
            f"q has shape {list(q.shape)}, with as many heads as tokens: pass heads_first=True for "
            "[batch, heads, n, head_dim], or False for [batch, n, heads, head_dim]"
        )
    return False
