"""norm and silu_and_mul, each one pass over memory. They are for inference, and have no derivative.

On a GPU they are Triton kernels under either back end. On a CPU they are plain torch.
"""

import importlib

import torch
from torch import Tensor
from torch.nn import functional

DTYPES = torch.bfloat16, torch.float16, torch.float32
MAX_NORM_WIDTH = 2**14  # a row stays in registers

_KERNELS = "prelayer.ops.triton.fused"
_NORM, _SILU_AND_MUL, _TAGS = "prelayer::norm", "prelayer::silu_and_mul", [torch.Tag.pt2_compliant_tag]
torch.library.define(_NORM, "(Tensor x, Tensor weight, Tensor? bias, float eps) -> Tensor", tags=_TAGS)
torch.library.define(_SILU_AND_MUL, "(Tensor gate, Tensor up) -> Tensor", tags=_TAGS)
norm, silu_and_mul = torch.ops.prelayer.norm.default, torch.ops.prelayer.silu_and_mul.default


def _check(x: Tensor, shape: torch.Size, **others: Tensor | None) -> None:
    if x.dtype not in DTYPES:
        raise TypeError(f"the input must be float32, float16 or bfloat16, got {x.dtype}")
    for name, other in others.items():
        if other is not None and (other.shape, other.dtype, other.device) != (shape, x.dtype, x.device):
            got = f"{other.dtype} {list(other.shape)} on {other.device}"
            raise ValueError(f"{name} must be {x.dtype} {list(shape)} on {x.device}, got {got}")


def _check_norm(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if not x.dim() or x.size(-1) > MAX_NORM_WIDTH:
        raise ValueError(f"x must end in a dimension of up to {MAX_NORM_WIDTH}, got {list(x.shape)}")
    _check(x, x.shape[-1:], weight=weight, bias=bias)


@torch.library.impl(_NORM, ["cpu", "cuda"])
def _(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Over the last dimension: a LayerNorm with a bias, and an RMSNorm without."""
    _check_norm(x, weight, bias)
    x, weight, bias = x.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
    if x.is_cuda and x.numel():
        out: Tensor = importlib.import_module(_KERNELS).norm(x, weight, bias, eps)
        return out
    if bias is None:
        return functional.rms_norm(x, weight.shape, weight, eps)
    return functional.layer_norm(x, weight.shape, weight, bias, eps)


@torch.library.register_fake(_NORM)
def _(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    _check_norm(x, weight, bias)
    return x.new_empty(x.shape)


@torch.library.impl(_SILU_AND_MUL, ["cpu", "cuda"])
def _(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, rounded between the two as those ops are."""
    _check(gate, gate.shape, up=up)
    gate, up = gate.contiguous(), up.contiguous()
    if gate.is_cuda and gate.numel():
        out: Tensor = importlib.import_module(_KERNELS).silu_and_mul(gate, up)
        return out
    return functional.silu(gate) * up


@torch.library.register_fake(_SILU_AND_MUL)
def _(gate: Tensor, up: Tensor) -> Tensor:
    _check(gate, gate.shape, up=up)
    return gate.new_empty(gate.shape)
