"""torch gives a custom op no forward-mode derivative, and would silently take it for zero."""

from torch import Tensor
from torch.autograd import forward_ad

from prelayer._torch import may_have_tangents


def refuse_tangents(**tensors: Tensor | None) -> None:
    if not may_have_tangents():
        return
    for name, tensor in tensors.items():
        if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
            raise ValueError(f"{name} has a forward-mode tangent, but only backward-mode gradients are supported")
