"""The kernels of `norm` and `silu_and_mul`. Tensors are contiguous, and of one dtype."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _norm(out, x, weight, bias, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):  # type: ignore[no-untyped-def]
    columns = tl.arange(0, PADDED)
    cells, live = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + cells, live, other=0.0).to(tl.float32)
    if bias is not None:
        row = tl.where(live, row - tl.sum(row, 0) / WIDTH, 0.0)
    row = row * tl.rsqrt(tl.sum(row * row, 0) / WIDTH + eps) * tl.load(weight + columns, live).to(tl.float32)
    if bias is not None:
        row += tl.load(bias + columns, live).to(tl.float32)
    tl.store(out + cells, row, live)


@triton.jit
def _silu_and_mul(out, gate, up, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = cells < count
    x = tl.load(gate + cells, live).to(tl.float32)
    silu = (x / (1 + tl.exp(-x))).to(out.dtype.element_ty)  # rounded, as between the model's own two ops
    tl.store(out + cells, silu.to(tl.float32) * tl.load(up + cells, live).to(tl.float32), live)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    out, width = torch.empty_like(x), len(weight)
    padded = triton.next_power_of_2(width)
    _norm[(x.numel() // width,)](out, x, weight, bias, eps, width, padded, num_warps=min(max(padded // 512, 1), 16))
    return out


def silu_and_mul(gate: Tensor, up: Tensor) -> Tensor:
    out = torch.empty_like(gate)
    _silu_and_mul[(triton.cdiv(out.numel(), _BLOCK),)](out, gate, up, out.numel(), _BLOCK)
    return out
