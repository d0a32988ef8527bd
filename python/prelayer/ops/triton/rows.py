"""Embedding rows, as in csrc/tables.h and csrc/cuda/rows.cuh. A matrix is (address, row stride, column stride)."""

import triton
import triton.language as tl

from prelayer.ops.tables import ROW_ENTRY, ROW_SPAN
from prelayer.ops.triton.memory import INT32, aligned, anywhere, last_at_most, offsets, pointer, read32, read64

ENTRY_BYTES, _SPAN_BYTES = tl.constexpr(ROW_ENTRY.size), tl.constexpr(ROW_SPAN.size)
_NUM_LATER, _END, _LATER, _FIRST = offsets(ROW_ENTRY, "num_later", "end", "later", "first")
_STOP, _DATA, _ROW_STRIDE = offsets(ROW_SPAN, "stop", "data", "row_stride")


@triton.jit
def find_row(table: tl.tensor, slot: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Whether a span covers the token at `index`, and the address of its row, or 0. An index of -1 reads nothing."""
    entry = table + (1 + slot) * ENTRY_BYTES
    span = entry + _FIRST
    start, stop = read32(span, index >= 0), read32(span + _STOP, index >= 0)
    later = (index >= stop) & (index < read32(entry + _END, index >= 0))
    if anywhere(later):
        spans = read64(entry + _LATER, later)
        found = last_at_most((spans, _SPAN_BYTES, INT32), read32(entry + _NUM_LATER, later), index)
        span = tl.where(later, spans + found * _SPAN_BYTES, span)
        start, stop = read32(span, index >= 0), read32(span + _STOP, index >= 0)
    covered = (index >= start) & (index < stop)
    return covered, read64(span + _DATA, covered) + (index - start) * read64(span + _ROW_STRIDE, covered)


@triton.jit
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    exists: tl.tensor,
    writes: tl.tensor,
    scaled: tl.tensor,
    scale: tl.tensor,
    any_scaled: tl.tensor,
) -> None:
    values = tl.load(source, exists, 0.0)
    if any_scaled:
        values = tl.where(scaled[:, None], (values.to(tl.float32) * scale).to(values.dtype), values)
    tl.store(target, values, writes)


@triton.jit
def copy_rows(
    embeds: tl.tuple,
    token: tl.tensor,
    hidden: tl.tensor,
    source: tl.tensor,
    source_stride: tl.tensor,
    writes: tl.tensor,
    scaled: tl.tensor,
    scale: tl.tensor,
    vectors: tl.tensor,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Copies from the addresses in `source`, or zeros for 0. `vectors`: all but the sources fit 16-byte moves."""
    target, exists, any_scaled = embeds[0] + token * embeds[1], writes & (source != 0), scale != 1.0
    first = tl.zeros((), tl.int32)
    if (vectors != 0) & ~anywhere(source % 16 != 0):
        per_vector: tl.constexpr = 128 // DTYPE.primitive_bitwidth
        count = hidden.to(tl.int32) // per_vector * per_vector  # the same number, visibly a multiple
        reads, stores = aligned(source, DTYPE)[:, None], aligned(target, DTYPE)[:, None]
        while first < count:
            column = tl.multiple_of(first, WIDTH) + tl.arange(0, WIDTH)[None, :]
            inside = column < count
            _copy(
                reads + column,
                stores + column,
                exists[:, None] & inside,
                writes[:, None] & inside,
                scaled,
                scale,
                any_scaled,
            )
            first += WIDTH
    else:
        while first < hidden:
            narrow = first + tl.arange(0, 128)[None, :]
            _copy(
                pointer(source[:, None] + narrow * source_stride[:, None], DTYPE),
                pointer(target[:, None] + narrow * embeds[2], DTYPE),
                exists[:, None] & (narrow < hidden),
                writes[:, None] & (narrow < hidden),
                scaled,
                scale,
                any_scaled,
            )
            first += 128
