"""Keeps in-place ops right, and their caches uncopied, under torch.compile. docs/design.md says what would go wrong.

Between Dynamo and its backend, a graph that holds such an op is rewritten so that no later stage meets an alias:
`inputs` separates or joins the inputs that share memory, and `views` hands each op whole tensors.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from prelayer import _torch
from prelayer._version import __version__
from prelayer.ops.compiling import inductor, inputs, views


class _Backend:
    """Stands before the user's backend, for one graph."""

    def __init__(self, trace: _torch.DynamoTrace) -> None:
        self.trace, self.backend, self.dynamo_mode = trace, trace.backend, trace.fake_mode
        self.__name__ = getattr(self.backend, "__name__", "backend")
        self.written: set[torch.UntypedStorage] = set()
        self.has_run = False

    def __call__(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        self.has_run = True
        _torch.detach_graph(module)
        graphs = [each for each in module.modules() if isinstance(each, fx.GraphModule)]
        separated = inputs.Inputs(self.trace, module, examples, self.written)
        for node in [node for each in graphs for node in each.graph.nodes]:
            views.rewrite(node, separated.moved, node.graph is not module.graph)
        separated.finish()
        for each in graphs:
            each.recompile()
        # The keys of Inductor's caches know neither which inputs alias nor which prelayer traced the graph.
        config: Any = torch.compiler.config
        with (
            config.patch(cache_key_tag=f"{config.cache_key_tag} prelayer {__version__}"),
            _torch.keeping_order() if separated.are_written else contextlib.nullcontext(),
        ):
            return separated.caller(self.backend(module, separated.examples))


def note_writes(tensors: Sequence[Tensor]) -> None:
    """The fake of each in-place op calls this with what it writes."""
    if _torch.inductor_is_loaded():
        inductor.mend()
    if (trace := _torch.DynamoTrace.current()) is None:
        return
    if not isinstance(trace.backend, _Backend):
        trace.backend = _Backend(trace)
    backend = trace.backend
    if not backend.has_run:
        if trace.fake_mode is not backend.dynamo_mode:  # Dynamo has handed the graph on, but not through us
            raise _torch.unsupported("a backend that can be replaced")
        backend.written.update(tensor.untyped_storage() for tensor in tensors)
        views.measure(trace.node)
