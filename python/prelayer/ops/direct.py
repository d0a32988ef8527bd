"""Eager calls that skip torch's dispatcher, which costs several times what a launch does.

They run the same checks and kernels as `torch.ops.prelayer`. Anything that needs to see the op (a compiler, a mode,
a tensor subclass, the profiler) gets the op itself. Callers refuse tensors that need gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from prelayer import _host, _torch
from prelayer.ops import backend

# A torch that lacks one of the names that they need gets the op at every call. `prelayer info` shows that.
AVAILABLE = _host.READS_TENSORS and None not in _torch.OBSERVERS


def fastest(name: str) -> Callable[..., None]:
    """The in-place op of that name. Pass every argument of its schema, by position."""
    op: Callable[..., None] = getattr(torch.ops.prelayer, name).default
    if not AVAILABLE:
        return op
    written = [i for i, a in enumerate(_torch.schema_arguments(op)) if a.is_write and not a.name.endswith("_table")]
    direct = _host.DirectCall(*backend.direct_addresses(name), written, _torch.OBSERVERS, _torch.increment_version).run

    def call(*arguments: Any) -> None:
        if is_dynamo_compiling() or not direct(arguments):
            op(*arguments)

    return call
