"""A patched rotary embedding returns its own cos and sin, and notes on them what they were made from.

Attention that is handed those very tensors turns q and k with our op. Anything else that reads or changes them finds
what it would in the unpatched model.
"""

import dataclasses
import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prelayer._torch import version_of
from prelayer.integrations.transformers.patching.classes import own_class
from prelayer.integrations.transformers.patching.columns import Columns, call, field, layer_types
from prelayer.integrations.transformers.patching.pairing import Pairing

MEASURED = "prelayer_measured"  # the embedding's attribute
_NOTES: dict[int, tuple["Angles", str, int]] = {}  # by a table's id. On the tensor, they would be saved with it
_POSITION_DTYPES = (torch.int64, torch.int32, torch.float32)

Site = tuple[str, str]  # a rotation function's module and name


class Measured(NamedTuple):
    columns: dict[str | None, Columns]  # by layer type
    pairings: dict[str | None, dict[Site, Pairing]]
    sections: str
    fixed: nn.Module | None  # a copy that answers for it, under max_model_len


@dataclasses.dataclass(eq=False)
class Angles:
    """One call of an embedding."""

    positions: Tensor  # as the ops take them
    scale: float
    turns: dict[Site, tuple[Pairing, Tensor, Tensor]]  # with the ops' frequencies and axes
    shared: dict[Any, Any] = dataclasses.field(default_factory=dict)  # what the layers of this call work out once


def with_note(table: Tensor, angles: Angles, part: str) -> Tensor:
    if table.is_inference():  # which keeps no count of writes
        with torch.inference_mode(False):
            table = table.clone()
    _NOTES[id(table)] = angles, part, version_of(table)
    weakref.finalize(table, _NOTES.pop, id(table), None)
    return table


def noted(table: Any) -> tuple[Angles | None, str | None]:
    """What a table was made from and which part it is, unless it has been written to since or needs a gradient."""
    note = _NOTES.get(id(table))
    return note[:2] if note and note[2] == version_of(table) and not table.requires_grad else (None, None)


def overrides(base: Any) -> dict[str, Any]:
    own = base.forward

    def forward(self: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        measured: Measured = getattr(self, MEASURED)
        source = self if measured.fixed is None else measured.fixed
        if torch.compiler.is_compiling():
            return own(source, x, *args, **kwargs)
        output = own(source, x, *args, **kwargs)
        tables = [output] if isinstance(output, Tensor) else output
        if (found := _angles(measured, source, tables[0], *args, **kwargs)) is None:
            return output
        tables = [with_note(table, found[0], part) for table, part in zip(tables, found[1], strict=True)]
        return tables[0] if isinstance(output, Tensor) else tuple(tables)

    def apply(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = base._apply(self, *args, **kwargs)
        follow(self)
        return result

    return {"forward": forward, "_apply": apply}


def follow(embedding: nn.Module) -> None:
    """Moves the fixed copy to the embedding's device. It is no child, so that no cast and no loader touches it."""
    fixed, device = getattr(embedding, MEASURED).fixed, next(embedding.buffers()).device
    if fixed is not None and device.type != "meta":
        with torch.inference_mode(False):
            fixed.to(device)


def sections_of(embedding: nn.Module) -> str:
    """What decides its columns' axes, in a form that an edit of the lists cannot reach."""
    return repr([value for name, value in vars(embedding).items() if "section" in name])


def _angles(
    measured: Measured, source: nn.Module, table: Tensor, position_ids: Any = None, layer_type: str | None = None
) -> tuple[Angles, tuple[str, ...]] | None:
    """With the parts of the result. None for a call unlike those that were measured."""
    columns = measured.columns.get(layer_type)
    if columns is None or type(table) is not Tensor or sections_of(source) != measured.sections:
        return None
    positions = position_ids.T if columns.of_tower else position_ids[None] if position_ids.dim() == 2 else position_ids
    if positions.shape[1:] != table.shape[:-1] or len(positions) not in (1, columns.num_dims):
        return None
    # A copy: callers advance their positions in place, and the backward pass reads them.
    dtype = positions.dtype if positions.dtype in _POSITION_DTYPES else torch.float32
    positions = positions.to(table.device, dtype, copy=True)
    inv_freq, scale = (getattr(source, field(layer_type, name)) for name in ("inv_freq", "attention_scaling"))
    if isinstance(scale, Tensor):
        return None
    turns = {}
    for site, pairing in measured.pairings[layer_type].items():
        indices, axes = on_device(pairing, table.device)
        frequencies = inv_freq.to(table.device, torch.float32).index_select(0, indices)
        turns[site] = pairing, frequencies if pairing.sign > 0 else -frequencies, axes
    return Angles(positions, scale, turns), columns.parts


@functools.cache
def on_device(pairing: Pairing, device: torch.device) -> tuple[Tensor, Tensor]:
    """Its indices and axes. They are never freed, since a CUDA graph may hold their addresses."""
    with torch.inference_mode(False):
        return torch.tensor(pairing.indices, device=device), torch.tensor(
            pairing.axes, dtype=torch.int32, device=device
        )


def fixed_at(embedding: Any, columns: dict[str | None, Columns], length: int) -> nn.Module | None:
    """A new embedding that keeps the frequencies of this length, if they depend on it."""
    kinds = getattr(embedding, "rope_type", "default")
    if not {"dynamic", "longrope"} & (set(kinds.values()) if isinstance(kinds, dict) else {kinds}):
        return None
    fixed: Any = own_class(embedding)(embedding.config)
    for layer_type in layer_types(fixed):
        call(fixed, layer_type, torch.tensor([[length - 1]]), columns[layer_type].of_tower)
    fixed.rope_type = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"
    return fixed  # type: ignore[no-any-return]
