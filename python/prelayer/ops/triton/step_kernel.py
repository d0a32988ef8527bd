"""One launch per step, whose programs take the three roles of csrc/cuda/step.cu."""

import triton.language as tl

from prelayer.ops.triton import positions, rows
from prelayer.ops.triton.batch import (
    BAD_ID,
    BAD_INDEX,
    BAD_SLOT,
    MISSING_ROW,
    audit,
    has_slot,
    is_usable,
    locate,
    report,
)
from prelayer.ops.triton.memory import FLOAT32, INT64, kernel, read_index

LANES = tl.constexpr(128)  # tokens, or requests, in a program that copies no rows


# fmt: off
@kernel
def step_kernel(
    slots: tl.int64, slots_stride: tl.int64, slots_type: tl.int64,
    starts: tl.int64, starts_stride: tl.int64, starts_type: tl.int64,
    computed: tl.int64, computed_stride: tl.int64, computed_type: tl.int64,
    num_reqs: tl.int64, num_tokens: tl.int64, num_slots: tl.int64, per_token: tl.int64, stamp: tl.int64,
    # Rows.
    embeds: tl.int64, embeds_row: tl.int64, embeds_column: tl.int64, embeds_type: tl.int64,
    hidden: tl.int64, row_table: tl.int64, vectors: tl.int64,
    # The lookup.
    ids: tl.int64, ids_stride: tl.int64, ids_type: tl.int64,
    weight: tl.int64, weight_row: tl.int64, weight_column: tl.int64,
    vocab_start: tl.int64, vocab_stop: tl.int64, sharded: tl.int64, write_rows: tl.int64, scale: tl.float32,
    # Positions.
    out: tl.int64, out_row: tl.int64, out_column: tl.int64, out_type: tl.int64,
    num_dims: tl.int64, position_table: tl.int64,
    lens: tl.int64, lens_stride: tl.int64, lens_type: tl.int64,
    # The dense table.
    dense: tl.int64, dense_row: tl.int64, dense_column: tl.int64, max_model_len: tl.int64,
    deltas: tl.int64, deltas_stride: tl.int64, deltas_type: tl.int64,
    ROWS: tl.constexpr, SPANS: tl.constexpr, DTYPE: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:
    """ROWS and SPANS say which tables the op has. The fused step has both, and the dense op neither."""
    # fmt: on
    mapping, offsets = (slots, slots_stride, slots_type), (starts, starts_stride, starts_type)
    batch = mapping, offsets, (computed, computed_stride, computed_type), num_reqs, num_tokens, num_slots, per_token
    marks = (position_table if SPANS else row_table, positions.ENTRY_BYTES if SPANS else rows.ENTRY_BYTES)
    usable = num_reqs >= 0
    if ROWS:
        usable &= is_usable(row_table, stamp, hidden, embeds_type)
    if SPANS:
        usable &= is_usable(position_table, stamp, num_dims, tl.where(out_type == FLOAT32, FLOAT32, INT64))

    program = tl.program_id(0).to(tl.int64)
    first_audit = (num_tokens + LANES - 1) // LANES
    first_row = first_audit + num_reqs // LANES + 1
    if program < first_audit:
        token = program * LANES + tl.arange(0, LANES)
        owned, slot, index = locate(batch, token)
        index = tl.where(usable, index, -1)
        fault = tl.where(usable & owned & (index < 0), tl.where(has_slot(batch, slot), BAD_INDEX, BAD_SLOT), 0)
        if ROWS and SPANS:
            token_id = read_index((ids, ids_stride, ids_type), token, index >= 0)
            unknown = (token_id < 0) | ((sharded == 0) & (token_id >= vocab_stop))
            covered, _row = rows.find_row(row_table, slot, tl.where(unknown, index, -1))
            unknown &= (index >= 0) & ~covered
            fault, index = tl.where(unknown, BAD_ID, fault), tl.where(unknown, -1, index)
        if SPANS or not ROWS:
            lengths = lens, lens_stride, lens_type
            if SPANS:
                late, plan = positions.plan_spans(position_table, lengths, num_dims, slot, index, out_type)
            else:
                table = dense, dense_row, dense_column, max_model_len, (deltas, deltas_stride, deltas_type)
                late, plan = positions.plan_dense(table, lengths, num_dims, slot, index, out_type)
            fault |= late
            good = (index >= 0) & (fault == 0)
            target = out, out_row, out_column, out_type
            positions.store_plan(target, num_dims, token, plan, good, token < num_tokens if ROWS else good)
        report(marks, batch, fault, slot)
    elif program < first_row:
        audit(marks, batch, (program - first_audit) * LANES + tl.arange(0, LANES), usable)
    elif ROWS:
        mine = (program - first_row) * TOKENS + tl.arange(0, TOKENS)
        size: tl.constexpr = DTYPE.primitive_bitwidth // 8
        my_id = read_index((ids, ids_stride, ids_type), mine, mine < num_tokens) if SPANS else mine
        _, my_slot, my_index = locate(batch, mine)
        my_index = tl.where(usable, my_index, -1)
        spanned, source = rows.find_row(row_table, my_slot, my_index)
        looks_up = (my_index >= 0) & ~spanned & (my_id >= vocab_start) & (my_id < vocab_stop)
        writes = mine < num_tokens if SPANS else source != 0
        if SPANS:
            report(marks, batch, tl.where(spanned & (source == 0), MISSING_ROW, 0), my_slot)
            source = tl.where(looks_up, weight + (my_id - vocab_start) * weight_row, source * write_rows)
        stride = tl.where(looks_up, weight_column, size)
        matrix = embeds, embeds_row, embeds_column
        rows.copy_rows(matrix, mine, hidden, source, stride, writes, looks_up, scale, vectors, DTYPE, WIDTH)
