"""Fakes of the rotary ops, and the gradient of apply_rope."""

from typing import Any

import torch
from torch import Tensor

from prelayer._torch import check_value
from prelayer.ops import library  # noqa: F401  (defines the ops)
from prelayer.ops.fake_checks import check_device


def _check(positions: Tensor, head_dim: int, heads_first: bool, others: dict[str, Any], **heads: Tensor | None) -> None:
    given = {name: tensor for name, tensor in heads.items() if tensor is not None}
    others = {name: tensor for name, tensor in others.items() if tensor is not None}
    check_device(next(iter(given.values())), positions=positions, **given, **others)
    batched = int(positions.dim() == 3)
    for name, x in given.items():
        flat = x.dim() == batched + 2 and not heads_first
        mismatch = f"{name} has shape {list(x.shape)}, which does not match positions of shape {list(positions.shape)}"
        if not 1 <= positions.dim() <= 3 or not (flat or x.dim() == batched + 3):
            raise ValueError(mismatch)
        check_value(x.size(batched + heads_first) == positions.size(-1), mismatch.__str__)
        check_value(
            x.size(-1) % head_dim == 0 if flat else x.size(-1) == head_dim,
            f"{name} has shape {list(x.shape)}, which is not made of heads of size {head_dim}".__str__,
        )


@torch.library.register_fake("prelayer::apply_rope")
def _apply_rope(
    positions: Tensor,
    q: Tensor,
    k: Tensor | None,
    frequencies: Tensor,
    axes: Tensor,
    head_dim: int,
    reads_adjacent: bool = False,
    writes_adjacent: bool = False,
    offset: int = 0,
    scale: float = 1.0,
    heads_first: bool = False,
    transposed: bool = False,
) -> tuple[Tensor, Tensor]:
    _check(positions, head_dim, heads_first, {"frequencies": frequencies, "axes": axes}, q=q, k=k)
    return torch.empty_like(q), q.new_empty(0) if k is None else torch.empty_like(k)


@torch.library.register_fake("prelayer::apply_rope_")
def _apply_rope_in_place(
    positions: Tensor,
    q: Tensor,
    k: Tensor | None,
    frequencies: Tensor,
    axes: Tensor,
    head_dim: int,
    reads_adjacent: bool = False,
    writes_adjacent: bool = False,
    offset: int = 0,
    scale: float = 1.0,
    heads_first: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
) -> None:
    others = {"frequencies": frequencies, "axes": axes, "q_norm": q_norm, "k_norm": k_norm}
    _check(positions, head_dim, heads_first, others, q=q, k=k)


@torch.library.register_fake("prelayer::apply_rope_qkv_")
def _apply_rope_qkv(positions: Tensor, qkv: Tensor, num_heads: int, num_kv_heads: int, *rest: Any, **more: Any) -> None:
    _apply_rope_in_place(positions, qkv, None, *rest, **more)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    positions, _, k, frequencies, axes, *ctx.layout, ctx.transposed = inputs
    if positions.requires_grad or frequencies.requires_grad:
        raise ValueError("positions or frequencies need gradients, but apply_rope has them only for q and k")
    ctx.save_for_backward(positions, frequencies, axes)
    ctx.has_k = k is not None


def _backward(ctx: Any, q_grad: Tensor, k_grad: Tensor) -> tuple[Tensor | None, ...]:
    """The op is linear in q and k, so its gradient is its transpose."""
    positions, frequencies, axes = ctx.saved_tensors
    q_grad, k_grad = torch.ops.prelayer.apply_rope(
        positions, q_grad, k_grad if ctx.has_k else None, frequencies, axes, *ctx.layout, not ctx.transposed
    )
    return None, q_grad, k_grad if ctx.has_k else None, *[None] * 9


torch.library.register_autograd("prelayer::apply_rope", _backward, setup_context=_save)
