"""Every private name of torch that prelayer uses. Where one is only a shorter way, the public way stands in for it."""

import copy
import functools
import importlib
import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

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


# False only while no level of forward mode is open. Every direct call asks, so it is no Python function.
may_have_tangents = functools.partial(vars(forward_ad).items().isdisjoint, [("_current_level", -1)])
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


def unsupported(lack: str) -> RuntimeError:
    return RuntimeError(
        f"prelayer's in-place ops cannot be compiled with torch {torch.__version__}, which lacks {lack}: without it, a "
        "write could land in the wrong place. Call them outside torch.compile, or upgrade prelayer"
    )


def _need(module: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (AttributeError, ImportError):
        raise unsupported(f"{module}.{name}") from None


class DynamoTrace:
    """The graph that Dynamo is building on this thread."""

    def __init__(self, output: Any) -> None:
        for name in ("compiler_fn", "export", "shape_env", "tracked_fakes", "tracing_context"):
            if not hasattr(output, name):
                raise unsupported(f"OutputGraph.{name}")
        self._output = output

    @classmethod
    def current(cls) -> "DynamoTrace | None":
        """None too for an export, whose graph goes to no backend."""
        if "torch._dynamo" not in sys.modules:
            return None
        current_tx = _need("torch._dynamo.symbolic_convert", "InstructionTranslator.current_tx")
        try:
            frame = current_tx()
        except AttributeError:  # this thread has never traced
            return None
        trace = None if frame is None else cls(frame.output)
        return None if trace is None or trace._output.export else trace

    @property
    def backend(self) -> Any:
        return self._output.compiler_fn

    @backend.setter
    def backend(self, backend: Any) -> None:
        self._output.compiler_fn = backend

    @property
    def fake_mode(self) -> Any:
        """Dynamo makes a new one for the backend."""
        return self._output.tracing_context.fake_mode

    @property
    def node(self) -> fx.Node:
        """The one whose fake result is being worked out."""
        node: fx.Node = _need("torch._dynamo.utils", "get_current_node")()
        return node

    def guard(self, inputs: Sequence[fx.Node], holds: Callable[..., bool]) -> None:
        """The graph is used only while `holds(*inputs)`."""
        sources = [node.meta["grapharg"].source for node in inputs]
        add = functools.partial(_guard_by_call, names=[source.name for source in sources], holds=holds)
        _need("torch._dynamo.guards", "install_guard")(sources[0].make_guard(add))

    def storage_offset(self, node: fx.Node, value: int) -> Any:
        """A symbol for an input's offset, even where Dynamo takes it for a constant."""
        kind = _need("torch._dynamo.source", "TensorProperty.STORAGE_OFFSET")
        source = _need("torch._dynamo.source", "TensorPropertySource")(node.meta["grapharg"].source, kind)
        if isinstance(offset := node.meta["example_value"].storage_offset(), torch.SymInt):
            return offset
        dynamic = _need("torch.fx.experimental.symbolic_shapes", "DimDynamic.DYNAMIC")
        symbol = self._output.shape_env.create_unspecified_symint_and_symbol(value, source, dynamic)
        self._output.tracked_fakes.append(_need("torch._dynamo.output_graph", "TrackedFake")(symbol, source, None))
        return symbol


def _guard_by_call(builder: Any, guard: Any, names: list[str], holds: Callable[..., bool]) -> None:
    add = _need("torch._dynamo.guards", "GuardBuilder.add_python_lambda_leaf_guard_to_root")
    scope = {**_need("torch._dynamo.guards", "_get_closure_vars")(), "prelayer_holds": holds}
    add(builder, [f"prelayer_holds({', '.join(names)})"], ["the same inputs overlap where prelayer writes"], scope)


def keeping_order() -> AbstractContextManager[Any]:
    """Or Inductor may move a read of a cache past the write that follows it, and then has to copy the cache."""
    _need("torch._inductor.config", "reorder_for_locality")
    patched: AbstractContextManager[Any] = _need("torch._inductor.config", "patch")(reorder_for_locality=False)
    return patched


def inductor_is_loaded() -> bool:
    return any(f"torch._inductor.{name}" in sys.modules for name in ("lowering", "compile_fx"))


def before_reinplacing(visit: Callable[[fx.Node], None]) -> None:
    """Inductor then calls `visit` on each in-place op of every graph, while that is still in its functional form."""
    matcher, passes = "torch._inductor.pattern_matcher", _need("torch._inductor.fx_passes.post_grad", "pass_patterns")
    for call in (torch.ops.higher_order.auto_functionalized, torch.ops.higher_order.auto_functionalized_v2):
        register = _need(matcher, "register_graph_pattern")(
            _need(matcher, "CallFunctionVarArgs")(call), pass_dict=passes[-1]
        )
        register(lambda match, *arguments, **options: visit(*match.nodes))


def lower_from_trace(op: Any) -> None:
    """If Inductor has no lowering for an op that returns an integer, it then takes the traced value."""
    graphs = _need("torch._inductor.virtualized", "V")

    def traced(*arguments: Any) -> Any:
        value = graphs.graph.current_node.meta["val"]
        return value.node.expr if isinstance(value, torch.SymInt) else value

    if op not in _need("torch._inductor.lowering", "lowerings"):
        _need("torch._inductor.lowering", "register_lowering")(op, type_promotion_kind=None)(traced)


def finish_reads_before(op: Any) -> None:
    """Inductor then computes all that reads an in-place op's arguments before it adds the op, and not just after."""
    lowering, graphs = "torch._inductor.lowering", _need("torch._inductor.virtualized", "V")
    _need(lowering, "make_fallback")(op, _need(lowering, "constrain_to_fx_strides"), warn=False)
    call, written = _need(lowering, "lowerings")[op], [i for i, a in enumerate(schema_arguments(op)) if a.is_write]

    def lower(*arguments: Any, **options: Any) -> Any:
        graph, names = graphs.graph, set()
        for tensor in (arguments[i] for i in written if arguments[i] is not None):
            tensor.realize()
            names.add(tensor.get_name())
        aliases: set[str] = set()  # a view as a dtype of another size is a buffer of its own
        for buffer in list(graph.buffers):
            if (names | aliases).intersection(buffer.get_inputs_that_alias_output()):
                aliases.add(buffer.get_name())
        for name in sorted(names | aliases):
            graph.mark_buffer_mutated(name)
        result = call(*arguments, **options)
        if aliases:  # whose readers the scheduler keeps only before the first write
            kernel = next(each for each in reversed(graph.operations) if getattr(each, "op_overload", None) is op)
            earlier = itertools.takewhile(lambda buffer: buffer is not kernel, graph.buffers)
            readers = [buffer.get_name() for buffer in earlier if aliases.intersection(buffer.get_read_names())]
            graph.additional_buffer_deps[kernel.get_operation_name()].update(readers)
        return result

    _need(lowering, "lowerings")[op] = lower


def detach_graph(module: fx.GraphModule) -> None:
    """Gives a backend's module a copy of its graph, since Dynamo goes on reading the inputs of its own."""
    inputs = module.graph.find_nodes(op="placeholder")
    module.graph = copy.deepcopy(module.graph)
    for old, new in zip(inputs, module.graph.find_nodes(op="placeholder"), strict=True):
        vars(new)["_dynamo_source"] = vars(old).get("_dynamo_source")


def add_input(graph: fx.Graph, name: str, example: Any) -> fx.Node:
    """A placeholder that Dynamo's backends take for one of its own."""
    node = graph.placeholder(name)
    node.meta["example_value"] = example
    vars(node)["_dynamo_source"] = None
    return node


def is_static_input(node: fx.Node) -> bool:
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def mark_static_input(node: fx.Node) -> None:
    """A CUDA graph then uses the input where it lies, and is recorded again for another address."""
    node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded", **node.meta.get("tensor_dict", {})}


def as_nodes(before: fx.Node, numbers: Sequence[Any]) -> list[Any]:
    """Constants as they are, and for symbolic integers, arithmetic on the nodes that come `before` in the graph."""
    evaluate = _need("torch.utils._sympy.interp", "sympy_interp")
    arithmetic = _need("torch.utils._sympy.reference", "PythonReferenceAnalysis")
    tracer, known = fx.proxy.GraphAppendingTracer(before.graph), dict[Any, fx.Proxy]()
    for node in itertools.takewhile(lambda node: node is not before, before.graph.nodes):
        if isinstance(value := node.meta.get("example_value"), torch.SymInt):
            known.setdefault(value.node.expr, fx.Proxy(node, tracer))

    def convert(number: Any) -> Any:
        if isinstance(number, int) or (expression := number.node.expr).is_number:
            return int(number)
        node = (known[expression] if expression in known else evaluate(arithmetic, known, expression)).node
        node.meta.setdefault("example_value", number)
        return node

    return list(map(convert, numbers))


def _exporting_flag() -> bool:
    return bool(torch.compiler._is_exporting_flag)


# In the releases that have the flag, Dynamo may take the public function for true under torch.compile too.
is_exporting = torch.compiler.is_exporting if _find("compiler._is_exporting_flag") is None else _exporting_flag


def holds(condition: Any) -> bool:
    """A condition on sizes. Where a compiler may not look at them, it is checked when the graph runs."""
    if not is_dynamo_compiling() and type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if not guard_or_true(condition):
        return False
    torch._check(condition)
    return True


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def below_autograd(op: Any, keys: Any, *arguments: Any) -> Any:
    """How an autograd kernel, which was given those dispatch keys, calls its op again."""
    return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def is_fake(tensor: object) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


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


def has_backward_hooks(module: nn.Module) -> bool:
    home = nn.modules.module
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or home._global_backward_hooks
        or home._global_backward_pre_hooks
    )


# A module's `__call__` runs the method of this name, if it has one, in place of `call_module`. Dynamo does not.
EAGER_CALL = "_compiled_call_impl"


def call_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Its hooks and its forward."""
    return module._call_impl(*args, **kwargs)
