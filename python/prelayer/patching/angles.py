"""A patched rotary embedding returns its own cos and sin, and notes on them what they were made from.

Attention that is handed those very tensors rotates q and k with our op. Anything else that reads or changes them finds
what it would in the unpatched model.
"""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prelayer._torch import version_of
from prelayer.patching.classes import PREFIX, overriding, own_class
from prelayer.patching.columns import Columns, call, field, layer_types
from prelayer.patching.pairing import Pairing, Site

MEASURED = f"{PREFIX}measured"  # the embedding's attribute
_NOTE = f"{PREFIX}note"  # a table's
_POSITION_DTYPES = (torch.int64, torch.int32, torch.float32)


class Measured(NamedTuple):
    columns: dict[str | None, Columns]  # by layer type
    pairings: dict[str | None, dict[Site, Pairing]]
    sections: str
    fixed: nn.Module | None  # a copy that answers for it, under max_model_len


class Turn(NamedTuple):
    """A pairing, with its tensors as the ops take them."""

    pairing: Pairing
    frequencies: Tensor
    axes: Tensor


@dataclasses.dataclass(eq=False)
class Angles:
    """One call of an embedding."""

    positions: Tensor  # as the ops take them
    scale: float
    turns: dict[Site, Turn]
    shared: dict[Any, Any] = dataclasses.field(default_factory=dict)  # what the layers of this call work out once


class _Note(NamedTuple):
    angles: Callable[[], Angles | None]
    part: str
    version: int

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A table that is saved or copied gets a blank in its place, which torch.load accepts."""
        return collections.OrderedDict, ()


def _counting(tensor: Tensor) -> Tensor:
    """One that was made in inference mode keeps no count of writes, and its copy does."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return tensor.clone()


def with_note(table: Tensor, angles: Callable[[], Angles | None], part: str) -> Tensor:
    table = _counting(table)
    setattr(table, _NOTE, _Note(angles, part, version_of(table)))
    return table


def noted(table: Any) -> tuple[Angles | None, str | None]:
    """What a table was made from and which part it is, unless it has been written to since or needs a gradient."""
    note = getattr(table, _NOTE, None)
    if type(note) is not _Note or note.version != version_of(table) or table.requires_grad:
        return None, None
    return note.angles(), note.part


def overrides(base: Any) -> dict[str, Any]:
    own = base.forward

    def forward(self: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        measured: Measured | None = getattr(self, MEASURED, None)
        if measured is None:  # a new instance of a patched one's class
            return own(self, x, *args, **kwargs)
        source = self if measured.fixed is None else measured.fixed
        output = own(source, x, *args, **kwargs)
        return output if torch.compiler.is_compiling() else _with_notes(measured, source, output, *args, **kwargs)

    def apply(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = base._apply(self, *args, **kwargs)
        if hasattr(self, MEASURED):
            follow(self)
        return result

    return overriding(base, "forward", forward) | overriding(base, "_apply", apply)


def follow(embedding: nn.Module) -> None:
    """Moves the fixed copy to the embedding's device. It is no child, so that no cast and no loader touches it."""
    fixed, device = getattr(embedding, MEASURED).fixed, next(embedding.buffers()).device
    if fixed is not None and device.type != "meta":
        with torch.inference_mode(False):
            fixed.to(device)


def sections_of(embedding: nn.Module) -> str:
    """What decides its columns' axes, in a form that an edit of the lists cannot reach."""
    return repr([value for name, value in vars(embedding).items() if "section" in name])


def _with_notes(
    measured: Measured, source: nn.Module, output: Any, position_ids: Any = None, layer_type: str | None = None
) -> Any:
    """A call unlike those that were measured gets none."""
    columns, tables = measured.columns.get(layer_type), [output] if isinstance(output, Tensor) else output
    if columns is None or type(tables[0]) is not Tensor or sections_of(source) != measured.sections:
        return output
    inv_freq = getattr(source, field(layer_type, "inv_freq"))
    scale = getattr(source, field(layer_type, "attention_scaling"))
    if isinstance(scale, Tensor):
        return output
    angles = _LazyAngles(columns, measured.pairings[layer_type], tables[0], position_ids, inv_freq, scale)
    if torch.is_grad_enabled():  # or a checkpointed layer would run other ops in its second pass than in its first
        angles()
    tables = [with_note(table, angles, part) for table, part in zip(tables, columns.parts, strict=True)]
    return tables[0] if isinstance(output, Tensor) else tuple(tables)


class _LazyAngles:
    """Makes them when they are first asked for, so that compiled layers, which never ask, cost no launch."""

    def __init__(
        self,
        columns: Columns,
        pairings: dict[Site, Pairing],
        table: Tensor,
        positions: Tensor,
        inv_freq: Tensor,
        scale: float,
    ) -> None:
        self._columns, self._pairings, self._scale = columns, pairings, scale
        self._shape, self._device = table.shape, table.device
        self._positions, self._inv_freq = _counting(positions), _counting(inv_freq)
        self._versions: tuple[int, int] | None = version_of(self._positions), version_of(self._inv_freq)
        self._angles: Angles | None = None

    def __call__(self) -> Angles | None:
        """None if the positions or the frequencies were written to before the first call."""
        if self._versions is not None:
            if self._versions == (version_of(self._positions), version_of(self._inv_freq)):
                self._angles = self._make()
            self._versions = None
        return self._angles

    def _make(self) -> Angles | None:
        given, columns, device = self._positions, self._columns, self._device
        positions = given.T if columns.of_tower else given[None] if given.dim() == 2 else given
        if (*positions.shape[1:], len(columns.axes)) != self._shape or len(positions) not in (1, columns.num_dims):
            return None
        # A copy: callers advance their positions in place, and the backward pass reads them.
        dtype = positions.dtype if positions.dtype in _POSITION_DTYPES else torch.float32
        positions, turns = positions.to(device, dtype, copy=True), {}
        made: dict[Any, tuple[Tensor, Tensor]] = {}  # the model's function and Liger's most often share their tensors
        for site, pairing in self._pairings.items():
            if (key := pairing[:3]) not in made:
                indices, axes = _on_device(pairing.indices, pairing.axes, device)
                frequencies = self._inv_freq.to(device, torch.float32).index_select(0, indices)
                made[key] = frequencies if pairing.sign > 0 else -frequencies, axes
            turns[site] = Turn(pairing, *made[key])
        return Angles(positions, self._scale, turns)


@functools.cache
def _on_device(indices: tuple[int, ...], axes: tuple[Any, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """They are never freed, since a CUDA graph may hold their addresses, and so outlive any torch.func transform."""
    with torch.inference_mode(False):
        made = torch.tensor(indices, device=device), torch.tensor(axes, dtype=torch.int32, device=device)
    return torch.func.debug_unwrap(made[0]), torch.func.debug_unwrap(made[1])


def fixed_at(embedding: Any, columns: dict[str | None, Columns], length: int) -> nn.Module | None:
    """A new embedding that keeps the frequencies of this length, if they depend on it."""
    kinds = getattr(embedding, "rope_type", "default")
    if not {"dynamic", "longrope"} & (set(kinds.values()) if isinstance(kinds, dict) else {kinds}):
        return None
    fixed: Any = own_class(embedding)(copy.deepcopy(embedding.config))
    for layer_type in layer_types(fixed):
        call(fixed, layer_type, torch.tensor([[length - 1]]), columns[layer_type].of_tower)
    fixed.rope_type = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"
    return fixed  # type: ignore[no-any-return]
