"""The kernels of `ops/fused.py`. Tensors are contiguous, and of one dtype."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _norm(out, x, weight, bias, eps, offset, WIDTH: tl.constexpr, PADDED: tl.constexpr):  # type: ignore[no-untyped-def]
    columns = tl.arange(0, PADDED)
    cells, live = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + cells, live, other=0.0).to(tl.float32)
    if bias is not None:
        row = tl.where(live, row - tl.sum(row, 0) / WIDTH, 0.0)
    row = row * tl.rsqrt(tl.sum(row * row, 0) / WIDTH + eps) * (tl.load(weight + columns, live).to(tl.float32) + offset)
    if bias is not None:
        row += tl.load(bias + columns, live).to(tl.float32)
    tl.store(out + cells, row, live)


@triton.jit
def _act_and_mul(out, gate, up, count, IS_GELU: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = cells < count
    x = tl.load(gate + cells, live).to(tl.float32)
    logit = 1.5957691216057308 * (x + 0.044715 * x * x * x) if IS_GELU else x  # (1 + tanh(y)) / 2 is sigmoid(2 y)
    active = (x / (1 + tl.exp(-logit))).to(out.dtype.element_ty)  # rounded, as between the model's own two ops
    tl.store(out + cells, active.to(tl.float32) * tl.load(up + cells, live).to(tl.float32), live)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float = 0.0) -> Tensor:
    out, width = torch.empty_like(x), len(weight)
    padded = triton.next_power_of_2(width)
    warps = min(max(padded // 512, 1), 16)
    _norm[(x.numel() // width,)](
        out, x, weight, bias, eps, offset, width, padded, num_warps=warps, enable_fp_fusion=True
    )
    return out


def act_and_mul(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
    out = torch.empty_like(gate)
    _act_and_mul[(triton.cdiv(out.numel(), _BLOCK),)](
        out, gate, up, out.numel(), is_gelu, _BLOCK, enable_fp_fusion=True
    )
    return out
