"""Fakes of the step ops. They return nothing, so all there is to do is to catch bad shapes while tracing."""

import torch
from torch import Tensor


def _check_rank(rank: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dim() != rank:
            raise ValueError(f"{name} must have {rank} dimensions, got shape {list(tensor.shape)}")


def _check_indices(**vectors: Tensor) -> None:
    _check_rank(1, **vectors)
    for name, vector in vectors.items():
        if vector.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} must have dtype int32 or int64, got {vector.dtype}")


def _check_batch(idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor) -> None:
    _check_indices(idx_mapping=idx_mapping, query_start_loc=query_start_loc, num_computed_tokens=num_computed_tokens)
    torch._check_value(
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
    _check_rank(2, embeds=embeds, positions=positions, embedding_weight=embedding_weight)
    _check_rank(2, row_table=row_table, position_table=position_table)
    _check_indices(input_ids=input_ids)
    _check_batch(idx_mapping, query_start_loc, num_computed_tokens)
    if embedding_weight.dtype != embeds.dtype:
        raise ValueError(f"embedding_weight has dtype {embedding_weight.dtype}, but embeds has {embeds.dtype}")
    torch._check_value(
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
    _check_rank(2, positions=positions, position_table=position_table)
    _check_batch(idx_mapping, query_start_loc, num_computed_tokens)
    if prefill_lens is not None:
        _check_indices(prefill_lens=prefill_lens)


@torch.library.register_fake("prelayer::overlay_embeds")
def _overlay_embeds(
    embeds: Tensor,
    row_table: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    per_token: bool = False,
) -> None:
    _check_rank(2, embeds=embeds, row_table=row_table)
    _check_batch(idx_mapping, query_start_loc, num_computed_tokens)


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
    _check_rank(2, positions=positions, prefill_positions=prefill_positions)
    _check_indices(prefill_delta=prefill_delta, prefill_lens=prefill_lens)
    _check_batch(idx_mapping, query_start_loc, num_computed_tokens)
