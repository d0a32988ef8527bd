"""A graph's inputs that share memory with one that is written.

Those that share no element are shown to the backend as unrelated tensors at offset 0, so one graph serves them
wherever they lie. Those that may are made again inside the graph, as views of their whole storage at offsets that are
inputs too.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from prelayer import _torch
from prelayer.ops.compiling.overlap import overlapping
from prelayer.ops.compiling.views import Moved, storage_of, value_of


class _Group(NamedTuple):
    members: list[int]  # indices of inputs
    narrowest: int  # the member in whose dtype the storage is passed
    last: int  # the member that reaches furthest


def _stop(x: Tensor, offset: Any) -> Any:
    """In elements from the storage's start."""
    return offset + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) + 1


def _is_misaligned(x: Tensor) -> bool:
    """Inductor's GPU kernels count on inputs that start on 16 bytes, if the traced ones do."""
    return x.is_cuda and x.storage_offset() * x.itemsize % 16 != 0


def _arrangement(written: Sequence[int], tensors: Sequence[Tensor]) -> tuple[list[list[int]], list[bool]]:
    """The groups that overlap where an op writes, and which of the written tensors are misaligned."""
    groups = [group for group in overlapping(tensors) if any(i in written for i in group)]
    return groups, [_is_misaligned(tensors[i]) for i in written]


def _are_arranged_so(written: Sequence[int], arrangement: Any, *tensors: Tensor) -> bool:
    return bool(_arrangement(written, tensors) == arrangement)


def _names_an_offset(node: fx.Node) -> bool:
    """An `as_strided` that counts from the start of the storage."""
    is_as_strided = str(getattr(node.target, "__name__", node.target)).startswith("as_strided")
    return is_as_strided and (len(node.args) > 3 or "storage_offset" in node.kwargs)


class Inputs:
    """Changes the placeholders of `module`. `written` has the storages of Dynamo's fakes that an op writes."""

    def __init__(
        self,
        trace: _torch.DynamoTrace,
        module: fx.GraphModule,
        examples: Sequence[Any],
        written: Collection[torch.UntypedStorage],
    ) -> None:
        self._trace, self._graph = trace, module.graph
        self._nodes = list(module.graph.find_nodes(op="placeholder"))
        self._groups: list[_Group] = []
        self._given, self._added = list(examples), list[Any]()
        self.moved: dict[fx.Node, Moved] = {}

        plain = [i for i, x in enumerate(examples) if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided]
        targets = {i for i in plain if storage_of(self._nodes[i]) in written}
        # A later call may pass an alias where this one did not. Weights are left out, to keep the guard short, and
        # so are scalars, which may stand for Python's floats.
        watched = [i for i in plain if i in targets or (type(examples[i]) is Tensor and examples[i].dim())]
        self.are_written = bool(targets)
        if not targets:
            return
        among = [place for place, i in enumerate(watched) if i in targets]
        arrangement = _arrangement(among, [examples[i] for i in watched])
        trace.guard([self._nodes[i] for i in watched], functools.partial(_are_arranged_so, among, arrangement))
        for group in arrangement[0]:
            self._join([watched[place] for place in group])
        absolute = {storage_of(node) for node in module.graph.nodes if _names_an_offset(node)}
        for i in targets:
            x = value_of(self._nodes[i])
            offset = x.storage_offset() if storage_of(self._nodes[i]) in absolute else int(_is_misaligned(examples[i]))
            self._given[i] = self._unrelated(x, offset)

    @property
    def examples(self) -> list[Any]:
        return [x for x, node in zip(self._given, self._nodes, strict=True) if node not in self.moved] + self._added

    def finish(self) -> None:
        """Puts views in place of the inputs that were joined."""
        with self._graph.inserting_before(first := self._first_op()):
            for node, (base, offset) in self.moved.items():
                node.replace_all_uses_with(self._view(base, value_of(node), offset, first))
        for node in self.moved:
            self._graph.erase_node(node)

    def caller(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Takes the inputs that Dynamo passes."""
        groups, kept = self._groups, [i for i, node in enumerate(self._nodes) if node not in self.moved]

        def call(*given: Any) -> Any:
            arguments = [given[i] for i in kept]
            for members, narrowest, last in groups:
                stop = _stop(given[last], given[last].storage_offset()) * given[last].itemsize
                arguments += [given[i].storage_offset() for i in members]
                arguments.append(given[narrowest].as_strided((stop // given[narrowest].itemsize,), (1,), 0))
            return compiled(*arguments)

        return call if groups else compiled

    def _unrelated(self, x: Tensor, offset: Any) -> Tensor:
        room = sum(size * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        with self._trace.fake_mode:
            memory = torch.empty(offset + room + 1, dtype=x.dtype, device=x.device)
            return memory.as_strided(x.shape, x.stride(), offset).detach().requires_grad_(x.requires_grad)

    def _join(self, members: list[int]) -> None:
        real, fakes = self._given, {i: value_of(self._nodes[i]) for i in members}
        if torch.is_grad_enabled() and (i := next((i for i in members if real[i].requires_grad), None)) is not None:
            raise ValueError(f"{self._nodes[i].name} needs gradients, but shares memory that prelayer writes in place")
        offsets = {i: self._trace.storage_offset(self._nodes[i], real[i].storage_offset()) for i in members}
        stops = {i: _stop(x, offsets[i]) * x.itemsize for i, x in fakes.items()}
        last = max(members, key=lambda i: _stop(real[i], real[i].storage_offset()) * real[i].itemsize)
        for i in members:
            bool(stops[i] <= stops[last])  # which makes it a guard
        narrowest = min(members, key=lambda i: real[i].itemsize)
        self._groups.append(_Group(members, narrowest, last))
        for i in members:
            self._add("offset", offsets[i])
        with self._trace.fake_mode:
            x = fakes[narrowest]
            base = self._add("memory", torch.empty(stops[last] // x.itemsize, dtype=x.dtype, device=x.device))
        if any(_torch.is_static_input(self._nodes[i]) for i in members):
            _torch.mark_static_input(base)
        self.moved.update({self._nodes[i]: Moved(base, offsets[i] * real[i].itemsize) for i in members})

    def _add(self, name: str, example: Any) -> fx.Node:
        with self._graph.inserting_before(self._first_op()):
            node = _torch.add_input(self._graph, f"prelayer_{name}_{len(self._added)}", example)
        self._added.append(example)
        return node

    def _first_op(self) -> fx.Node:
        first: fx.Node = next(node for node in self._graph.nodes if node.op != "placeholder")
        return first

    def _view(self, base: fx.Node, x: Tensor, offset: Any, before: fx.Node) -> fx.Node:
        """`offset` is in bytes. A wider element is first a row of the narrow ones."""
        narrow = value_of(base)
        ratio = x.itemsize // narrow.itemsize
        shape, strides = [*x.shape, ratio], [*(stride * ratio for stride in x.stride()), 1]
        if x.dtype == narrow.dtype:
            del shape[-1], strides[-1]
        *numbers, start = _torch.as_nodes(before, [*shape, *strides, offset // narrow.itemsize])
        node = self._graph.call_method("as_strided", (base, numbers[: len(shape)], numbers[len(shape) :], start))
        if x.dtype != narrow.dtype:
            node = self._graph.call_method("squeeze", (self._graph.call_method("view", (node, x.dtype)), -1))
        node.meta["example_value"] = x
        return node
