"""Finds out whether an attention's q and k may be overwritten, and their norms put off until the rotation.

It runs the module's own forward each way, on a CPU stand-in without the large weights, and compares all that it sees.
"""

import copy
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from prelayer._torch import MODULE_FIELDS
from prelayer.integrations.transformers import internals
from prelayer.integrations.transformers.patching import angles, classes, rotation
from prelayer.integrations.transformers.patching.columns import call
from prelayer.integrations.transformers.patching.pairing import wave
from prelayer.integrations.transformers.patching.rotation import Call, Flow

_TOKENS = 3
_MAX_VALUES = 2**20  # in a tensor that a stand-in copies
_EPS = 0.3  # large enough to show whether it is read


class _Product(nn.Module):
    """Stands in for a linear layer, of whatever kind."""

    def __init__(self, width: int, seen: list[Tensor], phase: int) -> None:
        super().__init__()
        self.row, self.seen = wave(width, phase=phase), seen

    def forward(self, x: Tensor) -> Tensor:
        self.seen.append(x.clone())
        return self.row + x[..., torch.arange(len(self.row)) % x.size(-1)] * self.row.flip(0)


class _Cache(rotation.RotatingCache):
    """Keeps the very tensors that it is given, as a real one may."""

    def __init__(self, seen: list[Tensor]) -> None:
        self.seen = seen

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.rotate_(k, v)
        self.seen += [k, v]
        return k, v


def likeness(attention: nn.Module) -> Any:
    """Equal for modules that take the same way through their forward."""
    fields = [
        (name, type(module), key, value)
        for name, module in attention.named_modules()
        for key, value in [("", None), *vars(module).items()]
        if isinstance(value, bool | int | float | str | None) and key != "layer_idx"
    ]
    config, index = getattr(attention, "config", None), getattr(attention, "layer_idx", None)
    kinds = getattr(config, "layer_types", None) or ()
    return id(config), tuple(kinds[index : index + 1]) if isinstance(index, int) else (), *fields


def flows_of(attention: nn.Module, embeddings: Iterable[nn.Module]) -> tuple[Flow, ...]:
    """Those that give what copying does, the best first. Both kinds of module are patched."""
    for embedding in embeddings:
        for layer_type, columns in getattr(embedding, angles.MEASURED).columns.items():
            try:
                positions = torch.arange(1, _TOKENS + 1).expand(columns.num_dims, -1)
                tables = call(_stand_in(embedding, []), layer_type, positions, columns.of_tower)
                trial = _Trial(attention, tables, columns.of_tower)
            except Exception:  # its code may raise anything, for the tables of other layers or for a stand-in
                continue
            if trial.turns:
                return tuple(trial.flows())
    return ()


class _Trial:
    def __init__(self, attention: nn.Module, tables: Any, of_tower: bool) -> None:
        self._seen: list[Tensor] = []
        self._results: list[tuple[str, Tensor]] = []
        self._module = _stand_in(attention, self._seen)
        for name, child in self._module.named_children():
            child.register_forward_hook(functools.partial(self._keep, name))
        first: Any = next(module for module in attention.modules() if _is_linear(module))
        self._shape = *[1] * (not of_tower), _TOKENS, first.in_features
        known = {"position_embeddings": tables, "position_ids": torch.arange(_TOKENS)[None], "shared_kv_states": {}}
        known |= {"cu_seqlens": torch.tensor([0, _TOKENS], dtype=torch.int32)}
        self._cache = _Cache(self._seen)
        known |= dict.fromkeys(("cache", "past_key_values", "layer_past"), self._cache)
        _, *parameters = inspect.signature(self._module.forward).parameters.values()
        self._arguments = {
            p.name: known.get(p.name)
            for p in parameters
            if p.name in known or (p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD)
        }
        self._expected, self._sources = self._run(None)

    def flows(self) -> Iterator[Flow]:
        children = dict(self._module.named_children())
        norms = tuple(name for name in self._sources if _may_be_norm(children[name]))
        for name in norms:
            classes.move(children[name], classes.subclass(classes.own_class(children[name]), rotation.norm_overrides))
        for flow in [*(Flow((), norms, offset) for offset in (0.0, 1.0) if norms), Flow(())]:
            if (sources := self._sources_if_right(flow)) is not None:
                may_wait = self._sources_if_right(flow._replace(may_wait=True)) is not None
                yield flow._replace(sources=sources, may_wait=may_wait)

    def _sources_if_right(self, flow: Flow) -> tuple[str, ...] | None:
        try:
            got, sources = self._run(flow)
        except Exception:  # as for a norm that spans several heads
            return None
        return sources if len(got) == len(self._expected) and all(map(_agree, got, self._expected)) else None

    def _run(self, flow: Flow | None) -> tuple[list[Tensor], tuple[str, ...]]:
        """All that was seen, and the children whose results were turned."""
        sources: list[str] = []
        self._seen.clear()
        self._results.clear()
        self.turns, self._cache.waiting = False, None

        def watch(inputs: list[Tensor], outputs: list[Tensor]) -> None:
            self.turns = True
            self._seen += outputs
            memory = {x.untyped_storage().data_ptr() for x in inputs}
            sources.extend(name for name, x in self._results if x.untyped_storage().data_ptr() in memory)

        norms = tuple(getattr(self._module, name) for name in (flow.norms if flow else ()))
        hidden = wave(*self._shape)
        planned = Call(flow, norms, self._cache if flow and flow.may_wait else None, watcher=watch)
        output = self._module.forward(hidden, **self._arguments, prelayer_call=planned)
        outputs = [x for x in (output if isinstance(output, tuple) else [output]) if isinstance(x, Tensor)]
        return [*self._seen, hidden, *outputs], tuple(dict.fromkeys(sources))

    def _keep(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        self._results += [
            (name, x) for x in (output if isinstance(output, tuple) else [output]) if isinstance(x, Tensor)
        ]


def _agree(got: Tensor, expected: Tensor) -> bool:
    return got.shape == expected.shape and got.allclose(expected, rtol=1e-3, atol=1e-3)


def _is_linear(module: nn.Module) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def _may_be_norm(module: nn.Module) -> bool:
    has_eps = isinstance(getattr(module, rotation.eps_name(module), None), float)
    return classes.is_stock(type(module)) and has_eps and [p.dim() for p in module.parameters()] == [1]


def _stand_in(module: Any, seen: list[Tensor], phase: int = 0) -> Any:
    if _is_linear(module):
        return _Product(module.out_features, seen, phase)
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    for name, value in vars(module).items():
        if isinstance(value, transformers.PretrainedConfig):
            vars(twin)[name] = internals.with_attention(value, "eager")
        elif name not in MODULE_FIELDS and name != "forward":
            vars(twin)[name] = (
                _EPS if name in ("eps", "variance_epsilon") else copy.copy(value) if isinstance(value, dict) else value
            )
    for name, tensor in [
        *module.named_parameters(recurse=False),
        *module.named_buffers(recurse=False, remove_duplicate=False),
    ]:
        if tensor.numel() > _MAX_VALUES:
            raise MemoryError(name)
        values = wave(*tensor.shape, phase=phase).abs()
        if isinstance(tensor, nn.Parameter):
            twin.register_parameter(name, nn.Parameter(values))
        else:
            twin.register_buffer(name, values if tensor.is_floating_point() else tensor.cpu())
    for name, child in module._modules.items():
        phase += 1
        twin.add_module(name, None if child is None else _stand_in(child, seen, phase))
    for name in (name for name, value in module._parameters.items() if value is None):
        twin.register_parameter(name, None)
    return twin.eval()
