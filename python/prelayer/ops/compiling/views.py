"""Hands an in-place op whole tensors, and the places of its views in them, through the op's twin in `prelayer_views`.

The twin makes the views when it runs, counting from wherever each whole tensor then starts.
"""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from prelayer import _torch
from prelayer.ops import library
from prelayer.ops.direct import fastest
from prelayer.ops.schemas import arguments_of, written_by

_LIBRARY = torch.library.Library("prelayer_views", "DEF")
_TYPES = {"Optional[Tensor]": "Tensor?"}


class Moved(NamedTuple):
    """Where an input now lies."""

    base: fx.Node
    offset: Any  # in bytes


class Write(NamedTuple):
    node: fx.Node
    name: str
    arguments: dict[str, Any]
    roots: dict[str, fx.Node]  # for each written argument that is not None: the tensor of which it is a view


def value_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def storage_of(node: fx.Node) -> torch.UntypedStorage | None:
    value = value_of(node)
    return value.untyped_storage() if _torch.is_fake(value) and value.layout == torch.strided else None


def _root(view: fx.Node) -> fx.Node:
    """The input, or the new tensor, that `view` was made from."""
    storage = storage_of(view)

    def holds_it(value: Any) -> bool:
        if isinstance(value, list | tuple):  # as from `split`
            return any(map(holds_it, value))
        return _torch.is_fake(value) and value.layout == torch.strided and value.untyped_storage() is storage

    root, node = view, view
    while (parent := next((each for each in node.all_input_nodes if holds_it(value_of(each))), None)) is not None:
        node = parent
        root = node if storage_of(node) is storage else root
    return root


def find_writes(module: fx.GraphModule) -> list[Write]:
    writes = []
    for graph in (each.graph for each in module.modules() if isinstance(each, fx.GraphModule)):
        for node in graph.nodes:
            if node.op == "call_function" and (name := _NAMES.get(node.target)):
                arguments = arguments_of(name, node.args, node.kwargs)
                written = {each: arguments[each] for each in written_by(name) if arguments[each] is not None}
                if all(storage_of(view) is not None for view in written.values()):  # a subclass has its own rules
                    writes.append(Write(node, name, arguments, {each: _root(view) for each, view in written.items()}))
    return writes


def _torch_finds(view: fx.Node, root: fx.Node) -> bool:
    """The cases that torch gets right, at less cost for each call than the twin's."""
    x = value_of(view)
    is_fixed = x.dtype == value_of(root).dtype and isinstance(x.storage_offset(), int)
    return view is root or (root.op != "placeholder" and is_fixed)


def rewrite(write: Write, moved: Mapping[fx.Node, Moved]) -> None:
    node, name, arguments, roots = write
    homes = {each: moved.get(root, Moved(root, 0)) for each, root in roots.items()}
    for each, (base, _) in homes.items():
        if each.endswith("_cache") and base.op == "placeholder":  # or mode="reduce-overhead" would skip CUDA graphs
            _torch.mark_static_input(base)
    if all(root not in moved and _torch_finds(arguments[each], root) for each, root in roots.items()):
        return
    bases = list(dict.fromkeys(base for base, _ in homes.values()))
    numbers, recipe = [stride for base in bases for stride in value_of(base).stride()], {}
    for each, (base, offset) in homes.items():
        x, root = value_of(arguments[each]), value_of(roots[each])
        numbers += [
            *x.shape,
            *x.stride(),
            offset + x.storage_offset() * x.itemsize - root.storage_offset() * root.itemsize,
        ]
        recipe[each] = bases.index(base), str(x.dtype).removeprefix("torch."), x.dim()
    with node.graph.inserting_before(node):
        numbers = _torch.as_nodes(node, numbers)
    others = [value for each, value in arguments.items() if each not in written_by(name)]
    node.target = getattr(torch.ops.prelayer_views, name).default
    node.args, node.kwargs = (bases, numbers, json.dumps(recipe), *others), {}


@functools.cache
def _read(name: str, recipe: str) -> list[tuple[int, tuple[int, torch.dtype, int] | None]]:
    """For each written argument: its index in the op's schema, and its base, dtype and rank unless it is None."""
    forms = {each: (base, getattr(torch, dtype), rank) for each, (base, dtype, rank) in json.loads(recipe).items()}
    return [(i, forms.get(each)) for i, each in enumerate(arguments_of(name)) if each in written_by(name)]


def _run(
    name: str, op: Callable[..., None], bases: list[Tensor], numbers: list[int], recipe: str, *others: Any
) -> None:
    arguments, laid_out, at = list(others), [], 0
    for base in bases:
        laid_out.append(_with_strides(base, tuple(numbers[at : (at := at + base.dim())])))
    for index, form in _read(name, recipe):
        view = None
        if form is not None:
            which, dtype, rank = form
            base = laid_out[which]
            start = (base.storage_offset() * base.itemsize + numbers[at + 2 * rank]) // dtype.itemsize
            memory = base if dtype == base.dtype else base.new_empty(0, dtype=dtype).set_(base.untyped_storage())
            view = memory.as_strided(numbers[at : at + rank], numbers[at + rank : at + 2 * rank], start)
            at += 2 * rank + 1
        arguments.insert(index, view)
    op(*arguments)
    for base, written in zip(bases, laid_out, strict=True):
        if written is not base:
            base.copy_(written)


def _with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A backend's decompositions may give a tensor that the graph makes other strides than Dynamo saw."""
    if x.stride() == strides or all(
        a == b or size < 2 for a, b, size in zip(x.stride(), strides, x.shape, strict=True)
    ):
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


_NAMES: dict[Any, str] = {}
for _name in filter(written_by, library.OPS):
    _packet = getattr(torch.ops.prelayer, _name)
    _NAMES |= {_packet: _name, _packet.default: _name}
    _others = (a for a in _torch.schema_arguments(_packet.default) if not a.is_write)
    _schema = "".join(f", {_TYPES.get(str(a.type), a.type)} {a.name}" for a in _others)
    _LIBRARY.define(
        f"{_name}(Tensor(a!)[] bases, SymInt[] numbers, str recipe{_schema}) -> ()",
        tags=[torch.Tag.needs_exact_strides],
    )
    _LIBRARY.impl(_name, functools.partial(_run, _name, fastest(_name)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"prelayer_views::{_name}", lambda *arguments: None, lib=_LIBRARY)
