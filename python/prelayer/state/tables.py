"""The two pointer tables, and the memory that their entries point at."""

import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor

from prelayer._checks import INT32_MAX, show, whole
from prelayer.ops.faults import raise_marked
from prelayer.ops.library import announce
from prelayer.ops.tables import POSITION_ENTRY, ROW_ENTRY, ROW_SPAN, pack_header, pack_position_entry, pack_row_entry
from prelayer.positions.items import Ranges
from prelayer.positions.layout import Layout
from prelayer.state.admission import Admission
from prelayer.state.place import Place

MAX_SIZE = 2**30  # of slots, tokens in a step, or columns


class HoldsAddresses:
    """Base of the tables, and of the state classes that own them."""

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} cannot be copied or pickled, because its tables hold addresses: make a new "
            "one and add the requests to it"
        )


class Table(HoldsAddresses):
    """Row 0 of `tensor` is a header, and row 1 + slot an entry. An entry of zeros is plain text."""

    def __init__(
        self,
        place: Place,
        num_slots: int,
        entry_size: int,
        width: int,
        dtype: torch.dtype,
        max_model_len: int,
    ) -> None:
        self.place = place
        self.num_slots = num_slots
        self.tensor = place.buffer(1 + num_slots, entry_size // 4, dtype=torch.int32)
        self._entry_size, self._first_entry = entry_size, self.tensor.data_ptr() + entry_size
        self._held: dict[int, Any] = {}
        admission = Admission(place)
        admission.write(self.tensor.data_ptr(), pack_header(width, dtype, max_model_len))
        admission.commit()
        announce(self.tensor)
        # A graph may keep the tensor and drop the state, so the tensor keeps what its entries point at.
        weakref.finalize(self.tensor, self._held.clear).atexit = False

    def checked_slot(self, name: str, value: Any) -> int:
        slot = whole(name, value)
        if not 0 <= slot < self.num_slots:
            raise IndexError(f"{name} must be from 0 to {self.num_slots - 1} (max_num_reqs - 1), got {slot}")
        return slot

    def clear(self, admission: Admission, slot: int) -> None:
        admission.write(self._first_entry + slot * self._entry_size, bytes(self._entry_size))
        admission.drop(self._held, slot)

    def check(self) -> None:
        if self.place.stream is not None:
            raise_marked(self.tensor, self.place.stream)

    def _set(self, admission: Admission, slot: int, entry: bytes, held: Any) -> None:
        admission.write(self._first_entry + slot * self._entry_size, entry)
        admission.hold(self._held, slot, held)


class RowTable(Table):
    def __init__(self, place: Place, num_slots: int, hidden_size: int, dtype: torch.dtype) -> None:
        super().__init__(place, num_slots, ROW_ENTRY.size, hidden_size, dtype, 0)

    def set(
        self, admission: Admission, slot: int, spans: bytes, owners: list[Tensor], lacks_rows: bool = False
    ) -> None:
        """`spans` are packed, ascend without overlap, and lie in the memory of `owners`, unless they lack rows."""
        if not spans:
            return self.clear(admission, slot)
        later = 0
        if len(spans) > ROW_SPAN.size:
            owners = [*owners, admission.upload(spans[ROW_SPAN.size :])]
            later = owners[-1].data_ptr()
        self._set(admission, slot, pack_row_entry(spans, later, lacks_rows), owners)


class PositionTable(Table):
    def __init__(
        self, place: Place, num_slots: int, num_dims: int, fractional: bool, max_model_len: int = INT32_MAX
    ) -> None:
        dtype = torch.float32 if fractional else torch.int64
        super().__init__(place, num_slots, POSITION_ENTRY.size, num_dims, dtype, max_model_len)
        self._num_dims = num_dims
        self._fractional = fractional

    def deltas(self) -> Tensor:
        return self.tensor[1:, POSITION_ENTRY.offsets["delta"] // 4]

    def layouts(self) -> dict[int, Layout]:
        return {slot: layout for slot, (layout, _) in self._held.items()}

    def layout(self, slot: int) -> Layout:
        layout: Layout = self._held[slot][0] if slot in self._held else Layout.text(0, self._num_dims)
        return layout

    def media(self, slot: int) -> Ranges:
        return self._held[slot][0].media if slot in self._held else ()

    def set(self, admission: Admission, slot: int, layout: Layout) -> None:
        if not isinstance(layout, Layout):
            raise TypeError(f"layout must be a Layout, got {show(layout)}; Layout.from_dense takes positions")
        if layout.num_dims != self._num_dims:
            raise ValueError(f"layout has {layout.num_dims} axes, but the state has num_dims={self._num_dims}")
        if layout.dtype.is_floating_point and not self._fractional:
            layout = _as_whole(layout)
        spans = layout.encoded()
        words = admission.upload(spans.words) if spans.words else None
        entry = pack_position_entry(layout.num_tokens, spans, 0 if words is None else words.data_ptr())
        self._set(admission, slot, entry, (layout, words))


def _as_whole(layout: Layout) -> Layout:
    fraction = layout.first_fraction()
    if fraction is not None:
        raise ValueError(
            f"layout has fractional positions, such as {fraction}, which an integer buffer cannot "
            "hold: pass layout.truncated(), or use an InputState with position_dtype=torch.float32"
        )
    return layout.truncated()
