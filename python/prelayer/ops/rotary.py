"""Fakes of the rotary ops, and the gradient of apply_rope."""

from typing import Any

import torch
from torch import Tensor

from prelayer._torch import check_value
from prelayer.ops.fakes import check_device, check_indices, register_fake


def _check(positions: Tensor, head_dim: int, heads_first: bool, **rest: Any) -> None:
    tensors = {name: value for name, value in rest.items() if isinstance(value, Tensor)}
    given = {name: tensor for name, tensor in tensors.items() if name in ("q", "k", "qkv")}
    check_device(next(iter(given.values())), positions=positions, **tensors)
    for name, x in given.items():
        _check_heads(name, x, positions, head_dim, heads_first)


def _check_heads(name: str, x: Tensor, positions: Tensor, head_dim: int, heads_first: bool) -> None:
    batched = int(positions.dim() == 3)
    flat = x.dim() == batched + 2 and not heads_first
    mismatch = f"{name} has shape {list(x.shape)}, which does not match positions of shape {list(positions.shape)}"
    if not 1 <= positions.dim() <= 3 or not (flat or x.dim() == batched + 3):
        raise ValueError(mismatch)
    check_value(x.size(batched + heads_first) == positions.size(-1), mismatch.__str__)
    check_value(
        x.size(-1) % head_dim == 0 if flat else x.size(-1) == head_dim,
        f"{name} has shape {list(x.shape)}, which is not made of heads of size {head_dim}".__str__,
    )


def _check_caches(positions: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, **rest: Any) -> None:
    _check(positions, v=v, k_cache=k_cache, v_cache=v_cache, **rest)
    k, head_dim, heads_first, batched = rest["k"], rest["head_dim"], rest["heads_first"], positions.dim() == 3
    check_indices(k, slots=slots)
    heads = k.size(-1) // head_dim if k.dim() == batched + 2 else k.size(batched + (not heads_first))
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        mismatch = f"{name} has shape {list(cache.shape)}, which does not hold the heads of k, {list(k.shape)}"
        if cache.dim() not in (3, 4):
            raise ValueError(mismatch)
        check_value(cache.size(-2) == heads, mismatch.__str__)
        check_value(name == "v_cache" or cache.size(-1) == head_dim, mismatch.__str__)
        if cache.dtype not in (k.dtype, torch.float8_e4m3fn, torch.float8_e5m2):
            raise ValueError(f"{name} must have k's dtype, {k.dtype}, or be viewed as a float8; got {cache.dtype}")
    _check_heads("v", v, positions, v_cache.size(-1), heads_first)


def _fake(q: Tensor, k: Tensor | None, **rest: Any) -> tuple[Tensor, Tensor]:
    _check(q=q, k=k, **rest)
    return torch.empty_like(q), q.new_empty(0) if k is None else torch.empty_like(k)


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


register_fake("apply_rope", _fake)
register_fake("apply_rope_", _check)
register_fake("apply_rope_qkv_", _check)
register_fake("apply_rope_and_cache_", _check_caches)
torch.library.register_autograd("prelayer::apply_rope", _backward, setup_context=_save)
