"""Expands the spans of a padded or packed batch into a dense tensor."""

import array
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from prelayer import _host
from prelayer._checks import INT32_MAX
from prelayer.ops.library import announce
from prelayer.ops.tables import POSITION_ENTRY, pack_header, pack_position_entry
from prelayer.positions.items import Prompt
from prelayer.positions.spans import ONE_ROW, Spans, to_word

_prepare_positions = torch.ops.prelayer.prepare_positions.default


class Stretches(NamedTuple):
    """Runs of neighbouring columns of the output, each of which shows a layout from its token `first` on.

    A record for each would keep the garbage collector busy when a mask has many holes.
    """

    spans: list[Spans]
    firsts: list[int]
    lengths: list[int]

    def add(self, spans: Spans, first: int, length: int) -> None:
        self.spans.append(spans)
        self.firsts.append(first)
        self.lengths.append(length)


def stretches_of(prompts: list[Prompt], spans: list[Spans], padding: Spans, num_columns: int) -> Stretches:
    """Covers the flattened batch from end to end."""
    stretches, column = Stretches([], [], []), 0
    for (_, _, pieces), own in zip(prompts, spans, strict=True):
        first = 0
        for start, stop in pieces:
            if start > column:
                stretches.add(padding, 0, start - column)
            stretches.add(own, first, stop - start)
            first, column = first + stop - start, stop
    if column < num_columns:
        stretches.add(padding, 0, num_columns - column)
    return stretches


def constant(value: int, num_dims: int, fractional: bool) -> Spans:
    """One span that puts every token at `value`."""
    base = to_word(float(value) if fractional else value)
    words = array.array("i", [0, 0, *[base] * num_dims, ONE_ROW, *[0] * (2 * num_dims)])
    return Spans(fractional, 1, INT32_MAX, 0, words.tobytes())


def fill_on_host(out: Tensor, stretches: Stretches) -> None:
    """`out` is [dims, columns] on the CPU. Row by row of a grid, this is several times faster than the op."""
    address, size, (num_dims, num_columns) = out.data_ptr(), out.element_size(), out.shape
    for spans, first, count in zip(*stretches, strict=True):
        _host.expand(spans, num_dims, first, first + count, address, num_columns)
        address += count * size


def fill_on_device(out: Tensor, stretches: Stretches) -> None:
    """One upload and one launch. Each stretch is a request, in a table that lasts for this call:

    | header, an entry per stretch | idx_mapping | query_start_loc | num_computed_tokens | span words |
    """
    count = len(stretches.spans)
    if count == 0:
        return
    starts = itertools.accumulate(stretches.lengths, initial=0)
    batch = array.array("i", [*range(count), *starts, *stretches.firsts]).tobytes()
    table_size = (1 + count) * POSITION_ENTRY.size
    size, offsets = table_size + len(batch), {}
    for spans in stretches.spans:
        if spans.words not in offsets:
            offsets[spans.words] = size
            size += len(spans.words)

    buffer = torch.empty(size // 4, dtype=torch.int32, device=out.device)
    address = buffer.data_ptr()
    table = [pack_position_entry(0, spans, address + offsets[spans.words]) for spans in stretches.spans]
    data = bytearray().join([pack_header(len(out), out.dtype, INT32_MAX), *table, batch, *offsets])
    buffer.copy_(torch.frombuffer(data, dtype=torch.int32))
    sizes = [table_size // 4, count, count + 1, count]
    rows, *ragged, _ = buffer.split_with_sizes([*sizes, len(buffer) - sum(sizes)])
    announce(rows := rows.view(1 + count, -1))
    _prepare_positions(out, rows, *ragged)
