"""torch gives a custom op no forward-mode derivative, and would silently take it for zero."""

from torch import Tensor
from torch.autograd import forward_ad


def refuse_tangents(**tensors: Tensor | None) -> None:
    if forward_ad._current_level < 0:
        return
    for name, tensor in tensors.items():
        if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
            raise ValueError(f"{name} has a forward-mode tangent, but only backward-mode gradients are supported")
