"""The step ops. Their arguments are those of the schemas."""

from typing import Any

import torch
import triton
from torch import Tensor

from prelayer.ops.library import is_announced
from prelayer.ops.tables import DTYPE_CODES, STAMP, read_header
from prelayer.ops.triton.memory import FLOAT_TYPES, is_aligned, on_device_of, strided
from prelayer.ops.triton.step_kernel import LANES, step_kernel

_checks = torch.ops.prelayer_checks
_TILE_BYTES = 8192
_NARROW_BYTES, _NARROW_TOKENS = 2048, 16  # rows up to this size share a program, this many at a time
_NO_LOOKUP = (0,) * 10 + (1.0,)
_NO_DENSE = (0,) * 7

Part = tuple[Any, ...]


def prepare_inputs(
    embeds: Tensor,
    positions: Tensor,
    row_table: Tensor,
    position_table: Tensor,
    weight: Tensor,
    input_ids: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    embed_scale: float = 1.0,
    vocab_start: int = 0,
    vocab_stop: int = -1,
    write_rows: bool = True,
    per_token: bool = False,
) -> None:
    batch = idx_mapping, query_start_loc, num_computed_tokens
    options = embed_scale, vocab_start, vocab_stop, write_rows, per_token
    _checks.prepare_inputs(embeds, positions, row_table, position_table, weight, input_ids, *batch, *options)
    sharded = (vocab_start, vocab_stop) != (0, -1)
    vocabulary = vocab_start, vocab_stop if sharded else len(weight), int(sharded)
    lookup = *_typed(input_ids), *strided(weight), *vocabulary, int(write_rows), embed_scale
    axes = _axes(positions, position_table, None)
    _launch(batch, len(input_ids), len(row_table) - 1, per_token, (embeds, row_table, weight), lookup, axes)


def prepare_positions(
    positions: Tensor,
    position_table: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    prefill_lens: Tensor | None = None,
    max_num_tokens: int = -1,
    per_token: bool = False,
) -> None:
    batch = idx_mapping, query_start_loc, num_computed_tokens
    _checks.prepare_positions(positions, position_table, *batch, prefill_lens, max_num_tokens, per_token)
    num_tokens = positions.size(1) if max_num_tokens == -1 else max_num_tokens
    _launch(batch, num_tokens, len(position_table) - 1, per_token, axes=_axes(positions, position_table, prefill_lens))


def overlay_embeds(
    embeds: Tensor,
    row_table: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    per_token: bool = False,
) -> None:
    batch = idx_mapping, query_start_loc, num_computed_tokens
    _checks.overlay_embeds(embeds, row_table, *batch, per_token)
    _launch(batch, len(embeds), len(row_table) - 1, per_token, (embeds, row_table, embeds))


def prepare_mrope_positions(
    positions: Tensor,
    prefill_positions: Tensor,
    prefill_delta: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    _checks.prepare_mrope_positions(
        positions, prefill_positions, prefill_delta, idx_mapping, query_start_loc, prefill_lens, num_computed_tokens
    )
    batch = idx_mapping, query_start_loc, num_computed_tokens
    dense = *strided(prefill_positions), prefill_positions.size(1), *_typed(prefill_delta)
    num_slots = len(prefill_positions) // len(positions)
    _launch(batch, positions.size(1), num_slots, False, axes=_axes(positions, None, prefill_lens), dense=dense)


prepare_mrope_positions_cpu = prepare_mrope_positions


def _require_ours(name: str, table: Tensor) -> None:
    """Refuses a table of another process, as torch_ext/cuda.cpp does."""
    if is_announced(table) or (table.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    if read_header(table)["stamp"] != STAMP:
        raise ValueError(
            f"{name} was not made by a state object of this process. A table holds addresses, so it cannot be saved: "
            "pass a live table to a saved program as an input"
        )


def _typed(tensor: Tensor) -> Part:
    return *strided(tensor), DTYPE_CODES[tensor.dtype]


def _axes(positions: Tensor, table: Tensor | None, prefill_lens: Tensor | None) -> Part:
    if table is not None:
        _require_ours("position_table", table)
    lens = (0, 0, 0) if prefill_lens is None else _typed(prefill_lens)
    return *_typed(positions), len(positions), 0 if table is None else table.data_ptr(), *lens


def _has_vector_rows(matrix: Tensor) -> bool:
    return is_aligned(matrix) and matrix.size(1) * matrix.element_size() % 16 == 0


def _launch(
    batch: tuple[Tensor, Tensor, Tensor],
    num_tokens: int,
    num_slots: int,
    per_token: bool,
    rows: tuple[Tensor, Tensor, Tensor] | None = None,
    lookup: Part = _NO_LOOKUP,
    axes: Part = (0,) * 9,
    dense: Part = _NO_DENSE,
) -> None:
    """`rows` is the output, its table, and the matrix that ids look up."""
    if per_token:
        num_tokens = min(num_tokens, len(batch[2]))
    num_reqs = len(batch[0])
    programs = triton.cdiv(num_tokens, LANES.value) + num_reqs // LANES.value + 1
    copies: Part = (0,) * 7
    tile = {"DTYPE": FLOAT_TYPES[torch.float32], "TOKENS": 1, "WIDTH": 1}
    if rows is not None:
        embeds, table, weight = rows
        _require_ours("row_table", table)
        hidden, size = embeds.size(1), embeds.element_size()
        copies = *_typed(embeds), hidden, table.data_ptr(), int(_has_vector_rows(embeds) and _has_vector_rows(weight))
        tokens = _NARROW_TOKENS if hidden * size <= _NARROW_BYTES else 1
        tile = {"DTYPE": FLOAT_TYPES[embeds.dtype], "TOKENS": tokens, "WIDTH": _TILE_BYTES // tokens // size}
        programs += triton.cdiv(num_tokens, tokens)
    ragged = *_typed(batch[0]), *_typed(batch[1]), *_typed(batch[2]), num_reqs, num_tokens, num_slots, int(per_token)
    with on_device_of(batch[0]):
        step_kernel[(programs,)](
            *ragged,
            STAMP,
            *copies,
            *lookup,
            *axes,
            *dense,
            ROWS=rows is not None,
            SPANS=axes[5] != 0,
            **tile,
        )
