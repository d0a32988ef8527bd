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
from prelayer.ops.schemas import arguments_of, written_by

# A torch that lacks one of the names that they need gets the op at every call. `prelayer info` shows that.
AVAILABLE = _host.READS_TENSORS and None not in _torch.OBSERVERS


def is_watched() -> bool:
    """Whether something needs to see ops, whatever their arguments."""
    return is_dynamo_compiling() or not AVAILABLE or any(observer() for observer in _torch.OBSERVERS)


def entry(name: str) -> Callable[[tuple[Any, ...]], bool]:
    """Runs an op on all its arguments, followed by the tensors for any results. False if it is one for the op."""
    if not AVAILABLE:
        return lambda arguments: False
    written = [i for i, a in enumerate(arguments_of(name)) if a in written_by(name) and not a.endswith("_table")]
    return _host.DirectCall(*backend.direct_addresses(name), written, _torch.OBSERVERS, _torch.increment_version).run


def fastest(name: str) -> Callable[..., None]:
    """The in-place op of that name. Pass every argument of its schema, by position."""
    op, direct = getattr(torch.ops.prelayer, name).default, entry(name)

    def call(*arguments: Any) -> None:
        if is_dynamo_compiling() or not direct(arguments):
            op(*arguments)

    return call
