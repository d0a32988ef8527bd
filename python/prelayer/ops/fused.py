"""norm, silu_and_mul and gelu_and_mul, each one pass over memory. They are for inference, and have no derivative.

On a GPU they are Triton kernels under either back end. On a CPU they are plain torch.
"""

import functools
import importlib

import torch
from torch import Tensor
from torch.nn import functional

DTYPES = torch.bfloat16, torch.float16, torch.float32
MAX_NORM_WIDTH = 2**14  # a row stays in registers

_KERNELS = "prelayer.ops.triton.fused"
_NORM, _SILU_AND_MUL, _GELU_AND_MUL = "prelayer::norm", "prelayer::silu_and_mul", "prelayer::gelu_and_mul"
_TAGS = [torch.Tag.pt2_compliant_tag]
torch.library.define(
    _NORM, "(Tensor x, Tensor weight, Tensor? bias, float eps, float offset=0.0) -> Tensor", tags=_TAGS
)
for _name in (_SILU_AND_MUL, _GELU_AND_MUL):
    torch.library.define(_name, "(Tensor gate, Tensor up) -> Tensor", tags=_TAGS)
norm = torch.ops.prelayer.norm.default
silu_and_mul, gelu_and_mul = torch.ops.prelayer.silu_and_mul.default, torch.ops.prelayer.gelu_and_mul.default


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
def _(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float = 0.0) -> Tensor:
    """Over the last dimension: a LayerNorm with a bias, and an RMSNorm without. Its gain is `weight + offset`."""
    _check_norm(x, weight, bias)
    x, weight, bias = x.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
    if x.is_cuda and x.numel():
        out: Tensor = importlib.import_module(_KERNELS).norm(x, weight, bias, eps, offset)
        return out
    gain = weight.float() + offset
    if bias is None:
        return functional.rms_norm(x.float(), gain.shape, gain, eps).to(x.dtype)
    return functional.layer_norm(x.float(), gain.shape, gain, bias.float(), eps).to(x.dtype)


@torch.library.register_fake(_NORM)
def _(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float = 0.0) -> Tensor:
    _check_norm(x, weight, bias)
    return x.new_empty(x.shape)


def _act_and_mul(is_gelu: bool, gate: Tensor, up: Tensor) -> Tensor:
    """SiLU or the tanh form of GELU, times `up`. It rounds between the two, as those ops do."""
    _check(gate, gate.shape, up=up)
    gate, up = gate.contiguous(), up.contiguous()
    if gate.is_cuda and gate.numel():
        out: Tensor = importlib.import_module(_KERNELS).act_and_mul(gate, up, is_gelu)
        return out
    return (functional.gelu(gate, approximate="tanh") if is_gelu else functional.silu(gate)) * up


def _fake_act_and_mul(gate: Tensor, up: Tensor) -> Tensor:
    _check(gate, gate.shape, up=up)
    return gate.new_empty(gate.shape)


for _name in (_SILU_AND_MUL, _GELU_AND_MUL):
    torch.library.impl(_name, ["cpu", "cuda"], functools.partial(_act_and_mul, _name == _GELU_AND_MUL))
    torch.library.register_fake(_name, _fake_act_and_mul)
