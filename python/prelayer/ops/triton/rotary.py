"""The rotary ops. Their arguments are those of the schemas."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from prelayer.ops.tables import DTYPE_CODES
from prelayer.ops.triton.memory import FLOAT_TYPES, is_aligned, on_device_of, strided
from prelayer.ops.triton.rotary_kernel import rotary_kernel

_checks = torch.ops.prelayer_checks
_TILE_PAIRS = 2048


class _Layout(NamedTuple):
    frequencies: Tensor
    axes: Tensor
    head_dim: int
    reads_adjacent: bool = False
    writes_adjacent: bool = False
    offset: int = 0
    scale: float = 1.0
    heads_first: bool = False

    def heads(self, x: Tensor, positions: Tensor) -> Tensor:
        """`x` as [batch, token, head, channel]."""
        x = x if positions.dim() == 3 else x[None]
        if self.heads_first:
            return x.transpose(1, 2)
        return x if x.dim() == 4 else x.unflatten(2, (x.size(2) // self.head_dim, self.head_dim))


class _Operand(NamedTuple):
    source: Tensor
    target: Tensor
    norm: Tensor | None = None

    def arguments(self) -> tuple[int, ...]:
        norm = (0, 0, 0) if self.norm is None else (*strided(self.norm), DTYPE_CODES[self.norm.dtype])
        return *strided(self.source), *strided(self.target), self.source.size(2), *norm

    def is_aligned(self) -> bool:
        norm_fits = self.norm is None or (self.norm.dtype == self.source.dtype and is_aligned(self.norm))
        return norm_fits and is_aligned(self.source) and is_aligned(self.target)


def apply_rope(positions: Tensor, q: Tensor, k: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    q_out, k_out = _checks.apply_rope(positions, q, k, *rest)
    layout, transposed = _Layout(*rest[:8]), any(rest[8:])
    if transposed:
        layout = layout._replace(reads_adjacent=layout.writes_adjacent, writes_adjacent=layout.reads_adjacent)
    pairs = [(x, out) for x, out in ((q, q_out), (k, k_out)) if x is not None]
    operands = [_Operand(layout.heads(x, positions), layout.heads(out, positions)) for x, out in pairs]
    _launch(positions, operands, layout, transposed=transposed)
    return q_out, k_out


def apply_rope_(positions: Tensor, q: Tensor, k: Tensor | None, *rest: Any) -> None:
    _checks.apply_rope_(positions, q, k, *rest)
    layout = _Layout(*rest[:8])
    _in_place(positions, [layout.heads(x, positions) for x in (q, k) if x is not None], layout, *rest[8:])


def apply_rope_qkv_(positions: Tensor, qkv: Tensor, num_heads: int, num_kv_heads: int, *rest: Any) -> None:
    _checks.apply_rope_qkv_(positions, qkv, num_heads, num_kv_heads, *rest)
    layout = _Layout(*rest[:8])
    q, k, _ = layout.heads(qkv, positions).split([num_heads, num_kv_heads, num_kv_heads], dim=2)
    _in_place(positions, [q, k], layout, *rest[8:])


def _in_place(
    positions: Tensor,
    tensors: list[Tensor],
    layout: _Layout,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
) -> None:
    operands = [_Operand(x, x, norm) for x, norm in zip(tensors, (q_norm, k_norm), strict=False)]
    _launch(positions, operands, layout, eps, norm_offset)


def _launch(
    positions: Tensor,
    operands: list[_Operand],
    layout: _Layout,
    eps: float = 0.0,
    norm_offset: float = 0.0,
    transposed: bool = False,
) -> None:
    operands = [operand for operand in operands if operand.source.numel()]
    if not operands:
        return
    q = operands[0].source
    positions = positions if positions.dim() == 3 else positions.view(-1, 1, positions.size(-1))
    num_pairs, num_heads = len(layout.frequencies), sum(operand.source.size(2) for operand in operands)
    norm = any(operand.norm is not None for operand in operands)
    copies_rest = 2 * num_pairs < layout.head_dim and (norm or q is not operands[0].target)
    pairs, channels = triton.next_power_of_2(num_pairs), triton.next_power_of_2(layout.head_dim)
    heads = max(_TILE_PAIRS // (channels // 2 if norm or copies_rest else max(pairs, 16)), 1)
    with on_device_of(q):
        rotary_kernel[(q.size(0) * q.size(1), triton.cdiv(num_heads, heads))](
            *operands[0].arguments(),
            *(operands[1].arguments() if operands[1:] else (0,) * 14),
            *strided(positions),
            DTYPE_CODES[positions.dtype],
            *strided(layout.frequencies),
            *strided(layout.axes),
            q.size(1),
            len(positions),
            int(transposed),
            layout.scale,
            eps,
            norm_offset,
            HEAD_DIM=layout.head_dim,
            NUM_PAIRS=num_pairs,
            OFFSET=layout.offset,
            READS_ADJACENT=layout.reads_adjacent,
            WRITES_ADJACENT=layout.writes_adjacent,
            TWO_ANGLES=len(layout.axes) == 2,
            NORM=norm,
            COPIES_REST=copies_rest,
            DTYPE=FLOAT_TYPES[q.dtype],
            ALIGNED=all(map(_Operand.is_aligned, operands))
            and is_aligned(layout.frequencies)
            and is_aligned(layout.axes),
            HEADS=heads,
            PAIRS=pairs,
            CHANNELS=channels,
        )
