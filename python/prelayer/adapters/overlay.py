"""Hooks on a model's input embedding that put adapters' rows in place of virtual tokens."""

import array
import contextlib
import itertools
import operator
from collections.abc import KeysView, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prelayer._checks import show
from prelayer._torch import forward_hooks, holds
from prelayer.adapters.positions import hook_positions
from prelayer.ops.direct import fastest
from prelayer.state.admission import Admission
from prelayer.state.place import Place
from prelayer.state.rows import checked_dtype, span_of
from prelayer.state.tables import HoldsAddresses, RowTable

_overlay_embeds = fastest("overlay_embeds")


class Placement(NamedTuple):
    """Each token's adapter id and row, both 0 for text. Empty if no token is virtual."""

    ids: Sequence[int] = ()
    rows: Sequence[int] = ()


def place_tokens(ids: Sequence[int], rows: Sequence[int] | None, lengths: Mapping[int, int]) -> Placement:
    """From a mapping's `index_mapping` and `row_mapping`. `lengths` has the row count of each adapter in it."""
    if not lengths:
        return Placement()
    limits = {**lengths, 0: 1}
    if rows is None:
        return Placement(ids, _rows_in_order(ids, limits))
    picked = [row if adapter_id else 0 for adapter_id, row in zip(ids, rows, strict=True)]
    if min(picked) < 0 or any(map(operator.ge, picked, map(limits.__getitem__, ids))):
        i = next(i for i, row in enumerate(picked) if not 0 <= row < limits[ids[i]])
        raise ValueError(f"row_mapping[{i}] is {rows[i]}, but adapter {ids[i]} has {limits[ids[i]]} rows")
    return Placement(ids, picked)


def _rows_in_order(ids: Sequence[int], lengths: Mapping[int, int]) -> list[int]:
    rows: list[int] = []
    for adapter_id, run in itertools.groupby(ids):
        count, length = len(list(run)), lengths[adapter_id]
        if count % length:
            raise ValueError(
                f"index_mapping has a run of {count} tokens of adapter {adapter_id} at token {len(rows)}, which is "
                f"no multiple of its {length} rows; give a row_mapping for a chunk of a soft prompt"
            )
        rows += list(range(length)) * (count // length)
    return rows


def _input_embedding(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {show(model)}")
    thing: Any = model
    if hasattr(thing, "get_input_embeddings"):
        if hasattr(thing, "get_encoder") and (encoder := thing.get_encoder()) is not model:
            # Such a model's "input embedding" only lends its weight to those that are called.
            thing = encoder if thing.config.is_encoder_decoder else thing
        found = [thing.get_input_embeddings()]
    else:
        found = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    if len(found) != 1 or not isinstance(getattr(found[0], "weight", None), Tensor):
        raise ValueError(
            f"model must have get_input_embeddings() or exactly one nn.Embedding, but {type(model).__name__} has "
            f"{len(found)}; pass the embedding itself"
        )
    embedding: nn.Module = found[0]
    return embedding


class Overlay(HoldsAddresses):
    """The table and buffers never move, so a compiled or captured model sees each new placement.

    The hooks go on at `attach`. They leave the module, its weight and its state-dict keys as they are.
    """

    def __init__(self, model: nn.Module, place: Place, max_adapters: int, max_tokens: int) -> None:
        embedding: Any = _input_embedding(model)
        weight = embedding.weight
        if weight.device != place.device:
            raise ValueError(
                f"model has its embedding on '{weight.device}', but the manager's device is '{place.device}'"
            )
        self.dtype = checked_dtype("the dtype of the model's embedding", weight.dtype)
        self.hidden_size = weight.size(1)
        self._model, self._embedding, self._place, self._max_tokens = model, embedding, place, max_tokens
        self._table = RowTable(place, 1 + max_adapters, self.hidden_size, self.dtype)
        self._held: dict[int, Tensor] = {}
        self._slot_of = {0: 0}  # by adapter id; slot 0 is text
        self._handles: list[Any] = []
        # A spare entry each, so that a full batch is no special case for the compiler.
        self._slots, self._rows = (place.buffer(max_tokens + 1, dtype=torch.int32) for _ in range(2))
        self._starts = place.buffer(max_tokens + 2, dtype=torch.int32)
        self._device_length = place.buffer(1, dtype=torch.int32)
        self._length = 0
        with self._on_stream():
            self._starts.copy_(torch.arange(max_tokens + 2, device=place.device))

    @property
    def is_attached(self) -> bool:
        return bool(self._handles)

    def attach(self) -> None:
        """Takes the place of any earlier overlay on this embedding."""
        for hook in forward_hooks(self._embedding):
            if isinstance(earlier := getattr(hook, "__self__", None), Overlay):
                earlier.detach()
        self._handles = [
            self._embedding.register_forward_pre_hook(self._before_lookup),
            self._embedding.register_forward_hook(self._after_lookup, prepend=True),
            *hook_positions(self._model, self._is_virtual),
        ]

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def set(self, placement: Placement, tensors: dict[int, Tensor]) -> None:
        """Holds `tensors`, the rows of each adapter in `placement`, until the next call."""
        length = len(placement.ids)
        if not (length or self._length):
            return
        admission = Admission(self._place)
        slot_of = self._slots_for(tensors.keys())
        changes: dict[int, Tensor | None] = {self._slot_of[i]: None for i in self._held.keys() - tensors.keys()}
        changes.update({slot_of[i]: rows for i, rows in tensors.items() if rows is not self._held.get(i)})
        for slot, rows in changes.items():
            if rows is None:
                self._table.clear(admission, slot)
            else:  # the alias keeps the storage, whatever becomes of the tensor
                self._table.set(admission, slot, span_of(rows, 0), [admission.share(rows.detach())])
        stale = max(self._length - length, 0)
        words = array.array("i", [length, *placement.rows, *map(slot_of.__getitem__, placement.ids), *[0] * stale])
        with self._on_stream():
            staged = admission.copy(torch.frombuffer(words, dtype=torch.int32), torch.int32)

        def fill_buffers() -> None:
            with self._on_stream():
                self._device_length.copy_(staged[:1])
                self._rows[:length] = staged[1 : 1 + length]
                self._slots[: length + stale] = staged[1 + length :]

        for name, value in (("_held", tensors), ("_slot_of", slot_of), ("_length", length)):
            admission.hold(vars(self), name, value)
        admission.commit(fill_buffers)

    def check(self) -> None:
        self._table.check()

    def _slots_for(self, adapter_ids: KeysView[int]) -> dict[int, int]:
        """An adapter that stays keeps its slot, so that a step rewrites only the entries of those that come or go."""
        if adapter_ids == self._held.keys():
            return self._slot_of
        slot_of = {i: slot for i, slot in self._slot_of.items() if i == 0 or i in adapter_ids}
        free = itertools.filterfalse(set(slot_of.values()).__contains__, itertools.count())
        return slot_of | dict(zip(adapter_ids - slot_of.keys(), free, strict=False))

    def _on_stream(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._place.stream is None else torch.cuda.stream(self._place.stream)

    def _token_slots(self, count: int) -> Tensor:
        if not holds(count <= self._max_tokens):
            raise ValueError(f"the batch has {count} tokens, but max_num_batched_tokens is {self._max_tokens}")
        if not torch.compiler.is_compiling() and count < self._length:
            raise ValueError(
                f"the batch has {count} tokens, but index_mapping has {self._length}; call set_active_adapters "
                "before each step, with mapping=None if no token is virtual"
            )
        return self._slots[:count]

    def _is_virtual(self, ids: Tensor) -> Tensor:
        return self._token_slots(ids.numel()).view(ids.shape) != 0

    def _before_lookup(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """A virtual token's id may be anything, so it is not looked up."""
        if not args:
            return args
        return args[0].masked_fill(self._is_virtual(args[0]), 0), *args[1:]

    def _after_lookup(self, module: nn.Module, args: tuple[Any, ...], looked_up: Tensor) -> Tensor:
        if looked_up.dtype != self.dtype or looked_up.device != self._place.device:
            raise ValueError(
                f"the model was wrapped as {self.dtype} on '{self._place.device}', but is now {looked_up.dtype} on "
                f"'{looked_up.device}'; call create_prompt_adapter_manager after moving it"
            )
        embeds = looked_up.reshape(-1, self.hidden_size)
        count = embeds.size(0)
        # Every token goes in as a request of its own, at the index of its row.
        slots, starts = self._token_slots(count), self._starts[: count + 1]
        if torch.compiler.is_compiling():
            # A graph cannot read `_length`. A last offset past the batch makes the op report a mapping too long.
            starts = torch.where(starts == count, starts.maximum(self._device_length), starts)
        result = embeds.detach().clone() if embeds.requires_grad else embeds
        _overlay_embeds(result, self._table.tensor, slots, starts, self._rows[:count], True)
        if embeds.requires_grad:
            result = torch.where(slots[:, None] != 0, result, embeds)
        return result.view(looked_up.shape)
