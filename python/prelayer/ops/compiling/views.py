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


class _View(NamedTuple):
    """A written argument at the time of the call: a later `transpose_` changes Dynamo's fakes."""

    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any  # in bytes, from the start of its root
    root_strides: tuple[Any, ...]


def value_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _storage(value: Any) -> torch.UntypedStorage | None:
    return value.untyped_storage() if _torch.is_fake(value) and value.layout == torch.strided else None


def storage_of(node: fx.Node) -> torch.UntypedStorage | None:
    return _storage(value_of(node))


def _root(view: fx.Node) -> fx.Node:
    """The input, or the new tensor, that `view` was made from."""
    storage, root, node = storage_of(view), view, view

    def holds_it(value: Any) -> bool:
        return any(map(holds_it, value)) if isinstance(value, list | tuple) else _storage(value) is storage

    while parents := [each for each in node.all_input_nodes if holds_it(value_of(each))]:
        node = next((each for each in parents if value_of(each) is value_of(node)), parents[0])  # as for `out=`
        root = node if storage_of(node) is storage else root
    return root


def _written(node: fx.Node) -> dict[str, fx.Node]:
    name = _NAMES[node.target]
    arguments = arguments_of(name, node.args, node.kwargs)
    return {each: arguments[each] for each in written_by(name) if arguments[each] is not None}


def measure(node: fx.Node) -> None:
    """Called as Dynamo adds `node`, which may also be a function that calls the op, or a call on a subclass."""
    if (
        node.op == "call_function"
        and node.target in _NAMES
        and all(storage_of(x) is not None for x in _written(node).values())
    ):
        node.meta["prelayer"] = views = {}
        for name, argument in _written(node).items():
            x, root = value_of(argument), value_of(_root(argument))
            offset = x.storage_offset() * x.itemsize - root.storage_offset() * root.itemsize
            views[name] = _View(x.dtype, tuple(x.shape), x.stride(), offset, root.stride())


def rewrite(node: fx.Node, moved: Mapping[fx.Node, Moved], is_nested: bool) -> None:
    if (views := node.meta.pop("prelayer", None)) is None:
        return
    name, written = _NAMES[node.target], _written(node)
    roots = {each: _root(view) for each, view in written.items()}
    homes = {each: moved.get(root, Moved(root, 0)) for each, root in roots.items()}
    for each, (base, _) in homes.items():
        if each.endswith("_cache") and base.op == "placeholder":  # or mode="reduce-overhead" would skip CUDA graphs
            _torch.mark_static_input(base)
    if not is_nested and all(base is written[each] and base.op == "placeholder" for each, (base, _) in homes.items()):
        return  # whole inputs, such as a state's buffers
    bases = {base: (1,) if roots[each] in moved else views[each].root_strides for each, (base, _) in homes.items()}
    numbers, recipe = [stride for strides in bases.values() for stride in strides], {}
    for each, (base, offset) in homes.items():
        view = views[each]
        numbers += [*view.shape, *view.strides, offset + view.offset]
        recipe[each] = list(bases).index(base), str(view.dtype).removeprefix("torch."), len(view.shape)
    with node.graph.inserting_before(node):
        numbers = _torch.as_nodes(node, numbers)
    others = [
        value for each, value in arguments_of(name, node.args, node.kwargs).items() if each not in written_by(name)
    ]
    node.target = _twin(name, len(bases))
    node.args, node.kwargs = (*bases, numbers, json.dumps(recipe), *others), {}


@functools.cache
def _read(name: str, recipe: str) -> list[tuple[int, tuple[int, torch.dtype, int] | None]]:
    """For each written argument: its index in the op's schema, and its base, dtype and rank unless it is None."""
    forms = {each: (base, getattr(torch, dtype), rank) for each, (base, dtype, rank) in json.loads(recipe).items()}
    return [(i, forms.get(each)) for i, each in enumerate(arguments_of(name)) if each in written_by(name)]


def _run(name: str, op: Callable[..., None], count: int, *given: Any) -> None:
    """`given` is `count` bases; their strides, then each view's shape, strides and offset; and the rest."""
    numbers, recipe, *arguments = given[count:]
    bases, at = [], 0
    for base in given[:count]:
        bases.append(_with_strides(base, tuple(numbers[at : (at := at + base.dim())])))
    for index, form in _read(name, recipe):
        view = None
        if form is not None:
            which, dtype, rank = form
            base = bases[which]
            start = (base.storage_offset() * base.itemsize + numbers[at + 2 * rank]) // dtype.itemsize
            memory = base if dtype == base.dtype else base.new_empty(0, dtype=dtype).set_(base.untyped_storage())
            view = memory.as_strided(numbers[at : at + rank], numbers[at + rank : at + 2 * rank], start)
            at += 2 * rank + 1
        arguments.insert(index, view)
    op(*arguments)
    for base, written in zip(given, bases, strict=False):
        if written is not base:
            base.copy_(written)


def _with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A backend may give a tensor that the graph makes other strides than Dynamo saw."""
    if x.stride() == strides or all(a == b or n < 2 for a, b, n in zip(x.stride(), strides, x.shape, strict=True)):
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _twin(name: str, count: int) -> Any:
    return getattr(getattr(torch.ops.prelayer_views, name), f"of_{count}")


def _define_twin(name: str, count: int) -> Any:
    """An overload for each number of bases, as `torch.cond` takes no list or None for what an op writes."""
    overload, arguments = f"{name}.of_{count}", _torch.schema_arguments(getattr(torch.ops.prelayer, name).default)
    bases = [f"Tensor({letter}!) base_{letter}" for letter in "abcd"[:count]]
    others = [f"{_TYPES.get(str(a.type), a.type)} {a.name}" for a in arguments if not a.is_write]
    schema = ", ".join([*bases, "SymInt[] numbers", "str recipe", *others])
    # Asked for exact strides, Inductor copies a tensor onto itself where those of an axis of size 1 differ.
    _LIBRARY.define(f"{overload}({schema}) -> ()", tags=[torch.Tag.needs_fixed_stride_order])
    _LIBRARY.impl(overload, functools.partial(_run, name, fastest(name), count), "CompositeExplicitAutograd")
    torch.library.register_fake(f"prelayer_views::{overload}", lambda *arguments: None, lib=_LIBRARY)
    return _twin(name, count)


_NAMES: dict[Any, str] = {}
WRITERS = []  # the in-place ops and their twins
for _name in filter(written_by, library.OPS):
    _packet = getattr(torch.ops.prelayer, _name)
    _NAMES |= {_packet: _name, _packet.default: _name}
    WRITERS += [_packet.default, *(_define_twin(_name, count + 1) for count in range(len(written_by(_name))))]
