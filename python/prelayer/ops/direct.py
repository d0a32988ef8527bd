"""Eager calls that skip torch's dispatcher, which costs several times what a launch does.

They run the same checks and kernels as `torch.ops.prelayer`. Anything that needs to see the op (a compiler, a mode,
a tensor subclass, the profiler) gets the op itself. Callers refuse tensors that need gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from prelayer import _host
from prelayer.ops import backend

_OBSERVERS = (
    torch._C._is_torch_function_mode_enabled,
    torch._C._len_torch_dispatch_stack,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
    torch._C._autograd._profiler_enabled,
)


def fastest(name: str) -> Callable[..., None]:
    """The in-place op of that name. Pass every argument of its schema, by position."""
    op = getattr(torch.ops.prelayer, name).default
    written = [i for i, a in enumerate(op._schema.arguments) if a.is_write and not a.name.endswith("_table")]
    direct = _host.DirectCall(*backend.direct_addresses(name), written, _OBSERVERS).run

    def call(*arguments: Any) -> None:
        if is_dynamo_compiling() or not direct(arguments):
            op(*arguments)

    return call
