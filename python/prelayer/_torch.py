"""Every private name of torch that prelayer uses. Where one is only a shorter way, the public way stands in for it."""

import collections
import functools
import operator
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

# The first state imports torch._dynamo and with it the module below, whose default arguments keep the default process
# group. Its threads would outlive destroy_process_group and could abort the exit, so import it while there is no group.
if torch.distributed.is_available() and not torch.distributed.is_initialized():
    import torch.distributed.nn.functional

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _find(name: str, otherwise: Any = None) -> Any:
    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        return otherwise


def may_have_tangents() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


# Each returns something true while a mode, a transform, a tracer, the profiler or forward mode needs to see ops.
OBSERVERS = [
    _find("_C._is_torch_function_mode_enabled"),
    _find("_C._len_torch_dispatch_stack"),
    _find("_C._are_functorch_transforms_active"),
    _find("_C._is_tracing"),
    _find("_C._autograd._profiler_enabled"),
    may_have_tangents,
]
increment_version = _find("_C._increment_version", torch.autograd.graph.increment_version)
# The handle of a device's current stream, without the cost of a Stream object.
current_stream_handle = _find("_C._cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream)
check_value = torch._check_value
MODULE_FIELDS = frozenset(vars(nn.Module()))
_GLOBAL_HOOKS, _GLOBAL_PRE_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
# The memory that our ops write, for each graph that Dynamo is building.
_WRITTEN = WeakIdKeyDictionary()


def outside_graphs(method: _Method) -> _Method:
    """Keeps torch.compile out of a method that writes behind a table, where it could not see the order."""
    # The public one imports Dynamo here and now, which takes seconds.
    wrapped: _Method = _find("_disable_dynamo", torch.compiler.disable)(method)
    return wrapped


def mark_lasting(tensor: Tensor) -> None:
    """Tells torch.compile that a tensor keeps its shape and address.

    Otherwise a size that happens to equal the batch's becomes a guard, and mode="reduce-overhead" copies the
    tensor at every step, or gives up CUDA graphs if an op writes to it.
    """
    torch._dynamo.mark_static(tensor)
    torch._dynamo.mark_static_address(tensor)


def pin_overlapping_inputs(written: list[Tensor]) -> None:
    """While Dynamo traces a write: ties the graph to the offsets of those of its inputs that overlap in that memory.

    AOTAutograd replaces such inputs by their base, and makes them again at the offsets of the first call. Neither its
    guards nor its cache on disk look at offsets, so the views of another layer would be taken for the first one's.
    """
    tracer = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    if (frame := getattr(tracer, "current_tx", None)) is None:
        return
    if frame.output not in _WRITTEN:
        frame.output.add_graph_finalizer(functools.partial(_pin, _WRITTEN.setdefault(frame.output, set())))
    _WRITTEN[frame.output].update(StorageWeakRef(tensor.untyped_storage()) for tensor in written)


def _pin(written: set[StorageWeakRef], module: torch.fx.GraphModule) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import TensorProperty, TensorPropertySource

    sharing = collections.defaultdict(list)
    for node in module.graph.find_nodes(op="placeholder"):
        fake = node.meta["grapharg"].fake_tensor
        if type(fake) is torch._subclasses.FakeTensor and fake.layout == torch.strided:
            sharing[StorageWeakRef(fake.untyped_storage())].append(node.meta["grapharg"])
    places = []
    for views in (views for storage, views in sharing.items() if storage in written and len(views) > 1):
        for i in sorted(torch._C._dynamo.guards.compute_overlapping_tensors([view.example for view in views], False)):
            offset, base = views[i].fake_tensor.storage_offset(), views[i].example._base
            if isinstance(offset, int):  # a symbol is an input of the graph
                source = TensorPropertySource(views[i].source, TensorProperty.STORAGE_OFFSET)
                install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
                places.append((i, offset, None if base is None else list(base.shape)))
    if places:  # the cache's key holds the graph's text
        with module.graph.inserting_before(module.graph.find_nodes(op="output")[0]):
            module.graph.call_function(torch._assert, (True, str(places)))
        module.recompile()


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def below_autograd(keys: Any) -> Any:
    """The dispatch keys with which an autograd kernel calls its op again."""
    return keys & torch._C._after_autograd_keyset


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def real_tensors() -> AbstractContextManager[Any]:
    """Suspends FakeTensorMode and any tracer, for numbers that are worked out with torch."""
    return torch.utils._python_dispatch._disable_current_modes()


def is_of_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor._base is not None and isinstance(tensor._base, nn.Parameter))


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_hooks.values())


def has_hooks(module: nn.Module) -> bool:
    """Whether anything sees the module's inputs or results."""
    return bool(module._forward_hooks or module._forward_pre_hooks or _GLOBAL_HOOKS or _GLOBAL_PRE_HOOKS)


def version_of(tensor: Tensor) -> int:
    """Counts the writes to a tensor that was not made in inference mode."""
    return tensor._version


def schema_arguments(op: Any) -> list[Any]:
    """Each has a `name`, a `default_value` and `is_write`."""
    return list(op._schema.arguments)


def flash_attention(*arguments: Any, **options: Any) -> Any:
    """The op behind torch.nn.attention.varlen, whose own arguments differ in each of torch 2.10 to 2.13."""
    return torch.ops.aten._flash_attention_forward(*arguments, **options)


def cuda_linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`gelu(linear(x), approximate="tanh")` of a matrix, in one kernel. On a CPU this op gives another GELU."""
    return torch._addmm_activation(bias, x, weight.T, use_gelu=True)
