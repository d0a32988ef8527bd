"""Fakes of the step ops. They return nothing, so all there is to do is to catch bad shapes while tracing."""

import torch
from torch import Tensor

from prelayer._torch import check_value
from prelayer.ops import library  # noqa: F401  (defines the ops)
from prelayer.ops.fake_checks import check_indices, check_rank


def _check_batch(out: Tensor, idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor) -> None:
    check_indices(
        out, idx_mapping=idx_mapping, query_start_loc=query_start_loc, num_computed_tokens=num_computed_tokens
    )
    check_value(
        query_start_loc.size(0) == idx_mapping.size(0) + 1,
        lambda: f"query_start_loc has {query_start_loc.size(0)} entries for {idx_mapping.size(0)} requests",
    )


@torch.library.register_fake("prelayer::prepare_inputs")
def _prepare_inputs(
    embeds: Tensor,
    positions: Tensor,
    row_table: Tensor,
    position_table: Tensor,
    embedding_weight: Tensor,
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
    # The token count is left to the kernel: a bound on it here would become a guard of the graph.
    check_rank(embeds, 2, embeds=embeds, positions=positions, embedding_weight=embedding_weight)
    check_rank(embeds, 2, row_table=row_table, position_table=position_table)
    check_indices(embeds, input_ids=input_ids)
    _check_batch(embeds, idx_mapping, query_start_loc, num_computed_tokens)
    if embedding_weight.dtype != embeds.dtype:
        raise ValueError(f"embedding_weight has dtype {embedding_weight.dtype}, but embeds has {embeds.dtype}")
    check_value(
        embedding_weight.size(1) == embeds.size(1),
        lambda: f"embedding_weight has width {embedding_weight.size(1)}, but embeds has {embeds.size(1)}",
    )


@torch.library.register_fake("prelayer::prepare_positions")
def _prepare_positions(
    positions: Tensor,
    position_table: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    prefill_lens: Tensor | None = None,
    max_num_tokens: int = -1,
    per_token: bool = False,
) -> None:
    check_rank(positions, 2, positions=positions, position_table=position_table)
    _check_batch(positions, idx_mapping, query_start_loc, num_computed_tokens)
    if prefill_lens is not None:
        check_indices(positions, prefill_lens=prefill_lens)


@torch.library.register_fake("prelayer::overlay_embeds")
def _overlay_embeds(
    embeds: Tensor,
    row_table: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    per_token: bool = False,
) -> None:
    check_rank(embeds, 2, embeds=embeds, row_table=row_table)
    _check_batch(embeds, idx_mapping, query_start_loc, num_computed_tokens)


@torch.library.register_fake("prelayer::prepare_mrope_positions")
@torch.library.register_fake("prelayer::prepare_mrope_positions_cpu")
def _prepare_mrope_positions(
    positions: Tensor,
    prefill_positions: Tensor,
    prefill_delta: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    check_rank(positions, 2, positions=positions, prefill_positions=prefill_positions)
    check_indices(positions, prefill_delta=prefill_delta, prefill_lens=prefill_lens)
    _check_batch(positions, idx_mapping, query_start_loc, num_computed_tokens)
