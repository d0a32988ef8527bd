"""Positions, as in csrc/span.h and csrc/step.h.

Both sources give a plan: on each axis, a token's position is the word at `words + axis * gap` (or `base`, where
`words` is 0), plus `offset`, plus `column` and `row` times the steps at `steps` (none, where that is 0).
"""

import triton
import triton.language as tl

from prelayer.ops.tables import HEADER, POSITION_ENTRY
from prelayer.ops.triton.batch import BAD_PREFILL_LEN, OVERFLOW
from prelayer.ops.triton.memory import FLOAT32, INT32, INT64, last_at_most, offsets, pointer, read32, read64, read_index

ENTRY_BYTES = tl.constexpr(POSITION_ENTRY.size)
(_MAX_MODEL_LEN,) = offsets(HEADER, "max_model_len")
_NUM_TOKENS, _FRACTIONAL, _NUM_SPANS = offsets(POSITION_ENTRY, "num_tokens", "fractional", "num_spans")
_END, _DELTA, _WORDS = offsets(POSITION_ENTRY, "end", "delta", "words")


@triton.jit
def plan_dense(
    dense: tl.tuple, prefill_lens: tl.tuple, num_dims: tl.tensor, slot: tl.tensor, index: tl.tensor, dtype: tl.tensor
) -> tl.tuple:
    """The fault and the plan. `dense` is (address, row stride, column stride, max_model_len, prefill_delta)."""
    live = index >= 0
    text = live & (index >= read_index(prefill_lens, slot, live))
    delta = read_index(dense[4], slot, text)
    overflows = (delta < -(2**31)) | (delta >= 2**31) | ((dtype == INT32) & (index + delta >= 2**31))
    fault = tl.where(text, tl.where(overflows, OVERFLOW, 0), tl.where(live & (index >= dense[3]), BAD_PREFILL_LEN, 0))
    words = tl.where(text, 0, dense[0] + slot * num_dims * dense[1] + index * dense[2])
    zero = tl.zeros_like(index)
    return fault, (words, dense[1], zero, tl.where(text, index + delta, 0), zero, zero, zero, zero)


@triton.jit
def plan_spans(
    table: tl.tensor, prefill_lens: tl.tuple, num_dims: tl.tensor, slot: tl.tensor, index: tl.tensor, dtype: tl.tensor
) -> tl.tuple:
    """The fault and the plan. `prefill_lens`, unless at address 0, makes the spans act as the dense table would."""
    live = index >= 0
    entry = table + (1 + slot) * ENTRY_BYTES
    end, delta = read32(entry + _END, live), read32(entry + _DELTA, live)
    as_dense = live & (prefill_lens[0] != 0)
    in_prompt = as_dense & (index < read_index(prefill_lens, slot, as_dense))
    too_long = in_prompt & (index >= read32(table + _MAX_MODEL_LEN, True))
    live &= ~(in_prompt & (index >= read32(entry + _NUM_TOKENS, live)))  # never written, so 0
    text = live & ((index >= end) | (as_dense & ~in_prompt))
    overflows = text & (dtype == INT32) & (index + delta >= 2**31)
    fault = tl.where(too_long, BAD_PREFILL_LEN, tl.where(overflows, OVERFLOW, 0))

    spanned = live & ~text
    starts, count = read64(entry + _WORDS, spanned), read32(entry + _NUM_SPANS, spanned)
    i = last_at_most((starts, 4, INT32), count, index)
    span = starts + 4 * (count + i * (1 + num_dims))
    shape = starts + 4 * (count * (2 + num_dims) + read32(span, spanned))
    k = tl.where(spanned, index - read32(starts + 4 * i, spanned), 0)
    width = read32(shape, spanned)
    row = (k.to(tl.int32) // tl.maximum(width, 1).to(tl.int32)).to(tl.int64)
    words = tl.where(spanned, 4 + tl.where(width == 0, shape + 4 * k * num_dims, span), 0)
    steps = tl.where(width == 0, 0, shape + 4)
    base, offset = tl.where(text, delta, 0), tl.where(text, index, 0)
    return fault, (words, 4, base, offset, steps, k - row * width, row, read32(entry + _FRACTIONAL, live))


@triton.jit
def store_plan(
    positions: tl.tuple, num_dims: tl.tensor, token: tl.tensor, plan: tl.tuple, good: tl.tensor, writes: tl.tensor
) -> None:
    """`positions` is (address, row stride, column stride, dtype code). Tokens that are not `good` get 0."""
    words, gap, base, offset, steps, column, row, fractional = plan
    stepped = good & (steps != 0)
    axis = tl.zeros((), tl.int64)
    while axis < num_dims:
        start = tl.where(good, base, 0) + read32(words + axis * gap, good & (words != 0))
        moved = column * read32(steps + 4 * axis, stepped) + row * read32(steps + 4 * (num_dims + axis), stepped)
        moved += tl.where(good, offset, 0)
        address = positions[0] + axis * positions[1] + token * positions[2]
        if positions[3] == FLOAT32:
            summed = start.to(tl.int32).to(tl.float32, bitcast=True) + moved.to(tl.float32)
            tl.store(
                pointer(address, tl.float32), tl.where(fractional != 0, summed, (start + moved).to(tl.float32)), writes
            )
        elif positions[3] == INT64:
            tl.store(pointer(address, tl.int64), start + moved, writes)
        else:
            tl.store(pointer(address, tl.int32), (start + moved).to(tl.int32), writes)
        axis += 1
