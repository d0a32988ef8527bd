"""The rotary ops in plain torch, for what the kernels cannot serve: float64, torch.func, forward mode and ONNX.

They take the arguments of the schemas, already checked, and agree with the kernels to float32's rounding.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Convention(NamedTuple):
    """The ops' arguments from `frequencies` to `heads_first`."""

    frequencies: Tensor
    axes: Tensor
    head_dim: int
    reads_adjacent: bool = False
    writes_adjacent: bool = False
    offset: int = 0
    scale: float = 1.0
    heads_first: bool = False

    def heads(self, x: Tensor, positions: Tensor, width: int = 0) -> Tensor:
        """`x` as [batch, token, head, channel]."""
        width = width or self.head_dim
        x = x if positions.dim() == 3 else x[None]
        if self.heads_first:
            return x.transpose(1, 2)
        return x if x.dim() == 4 else x.unflatten(2, (x.size(2) // width, width))

    def like(self, x: Tensor, heads: Tensor) -> Tensor:
        """The inverse of `heads`, rounded to the dtype of `x`."""
        return (heads.transpose(1, 2) if self.heads_first else heads).reshape(x.shape).to(x.dtype)

    def rotated(self, heads: Tensor, positions: Tensor, transposed: bool) -> Tensor:
        """csrc/rotary.h has the formula."""
        pairs, reads, writes = self.frequencies.size(0), self.reads_adjacent, self.writes_adjacent
        at = positions.float()
        at = at if at.dim() == 3 else at[None, None] if at.dim() == 1 else at[:, None]
        at = at.permute(1, 2, 0)[:, :, None]  # [batch, token, 1, axis]
        angles = [
            ((at if at.size(-1) == 1 else at.index_select(-1, row.long())) * self.frequencies).to(heads.dtype)
            for row in self.axes.unbind()
        ]
        cos, sin = [angle.cos() * self.scale for angle in angles], [angle.sin() * self.scale for angle in angles]
        if transposed:
            reads, writes, sin = writes, reads, [-row for row in reversed(sin)]
        start, stop = self.offset, self.offset + 2 * pairs
        first, second = (
            heads[..., start:stop].unflatten(-1, (pairs, 2) if reads else (2, pairs)).unbind(-1 if reads else -2)
        )
        members = first * cos[0] - second * sin[0], second * cos[-1] + first * sin[-1]
        rotated = torch.stack(members, -1 if writes else -2).flatten(-2)
        return (
            rotated if 2 * pairs == self.head_dim else torch.cat([heads[..., :start], rotated, heads[..., stop:]], -1)
        )


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)


def apply_rope(positions: Tensor, q: Tensor, k: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    convention, (transposed, q_norm, k_norm, eps, norm_offset) = Convention(*rest[:8]), rest[8:]

    def forward(x: Tensor, norm: Tensor | None) -> Tensor:
        heads = _widened(convention.heads(x, positions))
        if norm is not None:
            heads = heads * (_inverse_rms(heads, eps) * (norm_offset + norm.to(heads.dtype)))
        return convention.like(x, convention.rotated(heads, positions, transposed))

    return forward(q, q_norm), q.new_empty(0) if k is None else forward(k, k_norm)


def apply_rope_backward(
    positions: Tensor, q: Tensor, k: Tensor | None, q_grad: Tensor, k_grad: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    convention, (q_norm, k_norm, eps, norm_offset) = Convention(*rest[:8]), rest[8:]

    def backward(x: Tensor | None, grad: Tensor | None, norm: Tensor | None) -> tuple[Tensor, Tensor]:
        if x is None or grad is None:
            return q.new_empty(0), q.new_empty(0)
        back = convention.rotated(_widened(convention.heads(grad, positions)), positions, True)
        if norm is None:
            return convention.like(x, back), q.new_empty(0)
        heads = _widened(convention.heads(x, positions))
        factor = _inverse_rms(heads, eps)
        unit, weighted = heads * factor, back * (norm_offset + norm.to(heads.dtype))
        x_grad = factor * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
        return convention.like(x, x_grad), (back * unit).sum((0, 1, 2)).to(norm.dtype)

    of_q, of_k = backward(q, q_grad, q_norm), backward(k, k_grad, k_norm)
    return of_q[0], of_k[0], of_q[1], of_k[1]


def apply_rope_(positions: Tensor, q: Tensor, k: Tensor | None, *rest: Any) -> None:
    new_q, new_k = apply_rope(positions, q, k, *rest[:8], False, *rest[8:])
    q.copy_(new_q)
    if k is not None:
        k.copy_(new_k)


def apply_rope_qkv_(positions: Tensor, qkv: Tensor, num_heads: int, num_kv_heads: int, *rest: Any) -> None:
    convention = Convention(*rest[:8])
    q, k, v = convention.heads(qkv, positions).split([num_heads, num_kv_heads, num_kv_heads], dim=2)
    batched = positions if positions.dim() == 3 else positions.reshape(-1, 1, positions.size(-1))
    q, k = apply_rope(batched, q, k, *convention._replace(heads_first=False), False, *rest[8:])
    qkv.copy_(convention.like(qkv, torch.cat([q, k, v], dim=2)))
