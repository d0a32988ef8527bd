"""A patched rotary embedding returns its own cos and sin, and notes on them what they were made from.

Attention that is handed those very tensors turns q and k with our op. Anything else that reads or changes them finds
what it would in the unpatched model.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prelayer._torch import version_of
from prelayer.integrations.transformers.patching.classes import own_class
from prelayer.integrations.transformers.patching.columns import Columns, call, field, layer_types
from prelayer.integrations.transformers.patching.pairing import Pairing

MEASURED = "prelayer_measured"  # the embedding's attribute
_NOTE = "prelayer_note"  # a table's
_POSITION_DTYPES = (torch.int64, torch.int32, torch.float32)

Site = tuple[str, str]  # a rotation function's module and name


class Measured(NamedTuple):
    columns: dict[str | None, Columns]  # by layer type
    pairings: dict[str | None, dict[Site, Pairing]]
    fixed: nn.Module | None  # a copy that answers for it, under max_model_len


@dataclasses.dataclass(eq=False)
class Angles:
    """One call of an embedding."""

    positions: Tensor  # as the ops take them
    scale: float
    turns: dict[Site, tuple[Pairing, Tensor, Tensor]]  # with the ops' frequencies and axes
    shared: dict[Any, Any] = dataclasses.field(default_factory=dict)  # what the layers of this call work out once


def note(table: Tensor, angles: Angles, part: str) -> None:
    vars(table)[_NOTE] = angles, part, version_of(table)


def noted(table: Any) -> tuple[Angles | None, str | None]:
    """What a table was made from and which part it is, unless it has been written to since."""
    angles, part, version = getattr(table, _NOTE, (None, None, None))
    return (angles, part) if angles is not None and version == version_of(table) else (None, None)


def overrides(base: Any) -> dict[str, Any]:
    own = base.forward

    def forward(self: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        measured: Measured = getattr(self, MEASURED)
        source = self if measured.fixed is None else measured.fixed
        if torch.compiler.is_compiling():
            return own(source, x, *args, **kwargs)
        if source is not self and next(source.buffers()).device != x.device:
            with torch.inference_mode(False):
                source.to(x.device)
        output = own(source, x, *args, **kwargs)
        _note_all(measured, source, [output] if isinstance(output, Tensor) else output, *args, **kwargs)
        return output

    return {"forward": forward}


def _note_all(
    measured: Measured, source: nn.Module, tables: Any, position_ids: Any = None, layer_type: str | None = None
) -> None:
    columns, first = measured.columns.get(layer_type), tables[0]
    inv_freq = getattr(source, field(layer_type, "inv_freq"), None)
    if columns is None or type(first) is not Tensor or first.requires_grad or not isinstance(inv_freq, Tensor):
        return
    positions = position_ids.T if columns.of_tower else position_ids[None] if position_ids.dim() == 2 else position_ids
    if positions.shape[1:] != first.shape[:-1] or len(positions) not in (1, columns.num_dims):
        return
    # A copy: callers advance their positions in place, and the backward pass reads them.
    dtype = positions.dtype if positions.dtype in _POSITION_DTYPES else torch.float32
    angles = Angles(
        positions.to(first.device, dtype, copy=True), getattr(source, field(layer_type, "attention_scaling")), {}
    )
    for site, pairing in measured.pairings[layer_type].items():
        indices, axes = on_device(pairing, first.device)
        frequencies = inv_freq.to(first.device, torch.float32).index_select(0, indices)
        angles.turns[site] = pairing, frequencies if pairing.sign > 0 else -frequencies, axes
    for table, part in zip(tables, columns.parts, strict=True):
        note(table, angles, part)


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
