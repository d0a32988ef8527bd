"""The rotary ops' checks of shapes and their results' strides, for tracing and for the decompositions."""

from typing import Any

import torch
from torch import Tensor

from prelayer._torch import check_value
from prelayer.ops.fakes import check_device, check_indices, register_fake


def check(positions: Tensor, head_dim: int, heads_first: bool, **rest: Any) -> None:
    tensors = {name: value for name, value in rest.items() if isinstance(value, Tensor)}
    given = {name: tensor for name, tensor in tensors.items() if name in ("q", "k", "qkv", "q_grad", "k_grad")}
    anchor = next(iter(given.values()))
    check_device(anchor, positions=positions, **tensors)
    for name, x in given.items():
        _check_heads(name, x, positions, head_dim, heads_first)
        if x.dtype != anchor.dtype or not x.is_floating_point():
            raise ValueError(f"{name} has dtype {x.dtype}, but q and k must have one float dtype")
    for name in ("q_norm", "k_norm"):
        if (norm := tensors.get(name)) is not None:
            mismatch = f"{name} must have shape [{head_dim}], got {list(norm.shape)}"
            check_value(norm.dim() == 1 and norm.size(0) == head_dim, mismatch.__str__)
            if rest.get("transposed"):
                raise ValueError("transposed is True, but a norm has no transpose")
    if "k_norm" in tensors and not given.keys() & {"k", "qkv"}:
        raise ValueError("k_norm is given, but k is None")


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
    check(positions, v=v, k_cache=k_cache, v_cache=v_cache, **rest)
    k, head_dim, heads_first, batched = rest["k"], rest["head_dim"], rest["heads_first"], positions.dim() == 3
    check_indices(k, slots=slots.flatten() if batched and slots.dim() == 2 else slots)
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


def _results(*names: str, **arguments: Any) -> tuple[Tensor, ...]:
    """An empty tensor stands for None."""
    check(**arguments)
    like = (arguments[name] for name in names)
    return tuple(arguments["q"].new_empty(0) if x is None else torch.empty_like(x) for x in like)


register_fake("apply_rope", lambda **arguments: _results("q", "k", **arguments))
register_fake("apply_rope_backward", lambda **arguments: _results("q", "k", "q_norm", "k_norm", **arguments))
register_fake("apply_rope_", check)
register_fake("apply_rope_qkv_", check)
register_fake("apply_rope_and_cache_", _check_caches)
