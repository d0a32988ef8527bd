"""The integers that describe a step, gathered on the host and sent to the device in one copy.

    tokens of a step:   | 1 1 1 1 1 1 | chunk of a prompt | chunk |
                          single tokens, shortest history first

On a GPU the single tokens are *paged*: their attention reads the cache through a table of blocks. The keys of all
other tokens are *gathered* from it.
"""

import itertools
import operator
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from prelayer.integrations.transformers.generation.pager import Chunk, Pager

_MIN_TABLE_TOKENS = 2048
_MAX_PADDING = 1.3  # single tokens attend together while the longest history is at most this times the shortest


class Segment(NamedTuple):
    """Gathered tokens that attend in one call: a chunk of a prompt, or single tokens with keys padded to one length."""

    queries: slice
    keys: slice
    is_singles: bool


def in_step_order(chunks: Iterable[Chunk]) -> list[Chunk]:
    return sorted(chunks, key=operator.attrgetter("length", "past"))


class Batch:
    """Named lists of integers. After `send`, `batch[name]` is one of them on the device.

    Args:
        chunks: In step order.
        is_paged: Whether single tokens are paged.
        pads_keys: Whether gathered single tokens attend together.
        padding: Rows to add to a batch of paged tokens, to give it the size of a CUDA graph.
    """

    def __init__(self, pager: Pager, chunks: Sequence[Chunk], is_paged: bool, pads_keys: bool, padding: int) -> None:
        self._values, self._padding = array("q"), padding
        self._places: dict[object, slice] = {}
        self._tensors: dict[object, Tensor] = {}
        self.segments: dict[int, list[Segment]] = {}  # by window

        starts = [0, *itertools.accumulate(chunk.length for chunk in chunks)]
        self.put("starts", starts, [starts[-1]])
        self.put("last", [start - 1 for start in starts[1:]])
        pasts = [chunk.past for chunk in chunks if chunk.length == 1]
        self.put("indices", itertools.chain(pasts, *(range(c.past, c.past + c.length) for c in chunks[len(pasts) :])))
        count = len(pasts) if is_paged else 0
        self.num_paged, self.table_width = count + padding, 0
        if count:
            self._put_paged(pager, chunks[:count])
        for window in pager.windows if count < len(chunks) else ():
            self._put_gathered(pager, window, chunks[count:], starts[count:], pads_keys)

    def put(self, name: object, values: Iterable[int], padding_row: Sequence[int] = (0,)) -> None:
        start = len(self._values)
        self._values.extend(values)
        self._values.extend(array("q", padding_row) * self._padding)
        self._places[name] = slice(start, len(self._values))
        self._values.extend([0] * (len(self._values) % 2))  # Triton compiles again for an address of another alignment

    def send(self, device: torch.device, into: Tensor | None = None) -> Tensor:
        packed = torch.frombuffer(self._values, dtype=torch.int64)
        if device.type == "cuda":
            packed = packed.pin_memory()
        self._sent = packed.to(device, non_blocking=True) if into is None else into.copy_(packed, non_blocking=True)
        return self._sent

    def __getitem__(self, name: object) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = self._sent[self._places[name]]
        return self._tensors[name]

    def _put_paged(self, pager: Pager, chunks: Sequence[Chunk]) -> None:
        self.put("pasts", [chunk.past for chunk in chunks], [-1])
        reach = _MIN_TABLE_TOKENS
        while reach <= chunks[-1].past:  # in long strides, since each width has graphs of its own
            reach *= 4
        self.table_width = width = -(-reach // pager.page_size)
        for window in pager.windows:
            table = array("q", bytes(8 * width * len(chunks)))
            for row, chunk in enumerate(chunks):
                blocks = pager.blocks(window, chunk)
                table[row * width : row * width + len(blocks)] = array("q", blocks)
            self.put(("table", window), table, [0] * width)

    def _put_gathered(
        self, pager: Pager, window: int, chunks: Sequence[Chunk], starts: Sequence[int], pads_keys: bool
    ) -> None:
        written = (pager.rows_written(window, chunk) for chunk in chunks)
        self.put(
            ("written", window), itertools.chain([-1] * self.num_paged, *written)
        )  # the paged kernel stores its own
        has_past = any(chunk.past for chunk in chunks)
        rows = [pager.rows_read(window, chunk) if has_past else [0] * chunk.length for chunk in chunks]
        self.put(("key counts", window), map(len, rows))
        self.put(("key starts", window), [0, *itertools.accumulate(map(len, rows))])

        segments = self.segments[window] = []
        first = num_keys = 0
        while first < len(chunks):
            stop, is_singles = first + 1, pads_keys and chunks[first].length == 1
            most = _MAX_PADDING * len(rows[first])
            while is_singles and stop < len(chunks) and chunks[stop].length == 1 and len(rows[stop]) <= most:
                stop += 1
            length = len(rows[stop - 1])
            for own in rows[first:stop]:
                own += [0] * (length - len(own))
            keys = slice(num_keys, num_keys := num_keys + length * (stop - first))
            segments.append(Segment(slice(starts[first], starts[stop]), keys, is_singles))
            first = stop
        self.put(("read", window), itertools.chain.from_iterable(rows) if has_past else ())
