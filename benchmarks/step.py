"""The fused step and positions alone, beside vLLM, compiled PyTorch and a copy of the same bytes."""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from prelayer import InputState, Layout, RopeState
from torch import Tensor
from torch.nn import functional

from benchmarks import peers
from benchmarks.timing import Figure, copy_floor, race, require_equal, triton_op
from benchmarks.workloads import DTYPE, HIDDEN, MAX_MODEL_LEN, MAX_TOKENS, NUM_SLOTS, VOCAB, Batch, step_workloads

Step = Callable[[], tuple[Tensor, Tensor]]


def our_steps(batch: Batch, weight: Tensor) -> tuple[Step, Step]:
    """Through the public class, and through the Triton kernel over the same tables."""
    state = InputState(weight, max_num_reqs=NUM_SLOTS, max_num_tokens=MAX_TOKENS, num_dims=3)
    for slot, request in batch.requests.items():
        state.add_request(slot, Layout.from_dense(request.positions), request.rows)
    ragged = batch.input_ids, batch.idx_mapping, batch.query_start_loc, batch.num_computed_tokens

    def triton() -> tuple[Tensor, Tensor]:
        triton_op("prepare_inputs")(
            state.embeds, state.positions, state.row_table, state.position_table, weight, *ragged
        )
        return state.embeds[: batch.num_tokens], state.positions[:, : batch.num_tokens]

    return functools.partial(state.prepare, *ragged), triton


def admitted(rope_class: Any, batch: Batch) -> Any:
    rope = rope_class(3, NUM_SLOTS, MAX_TOKENS, MAX_MODEL_LEN, batch.input_ids.device)
    for slot, request in batch.requests.items():
        rope.init_prefill_positions(slot, request, [0] * request.positions.size(1), [])
    return rope


class Vllm:
    """What vLLM's GPU runner does for these inputs: lookup, media merge, buffer copy, overlay, positions."""

    def __init__(self, batch: Batch, weight: Tensor) -> None:
        self.code = peers.vllm_inputs()
        self.batch, self.weight = batch, weight
        self.buffer = weight.new_empty(MAX_TOKENS, HIDDEN)
        self.rope = admitted(self.code.RopeState, batch)
        self.overlay = self.code.PromptEmbedsState(NUM_SLOTS, HIDDEN, DTYPE, weight.device, free_after_prefill=False)
        for slot, request in batch.requests.items():
            rows = None if request.prompt_embeds is None else request.prompt_embeds.cpu()
            new = SimpleNamespace(req_id=slot, prompt_embeds=rows, prompt_is_token_ids=None, prompt_embeds_offset=0)
            self.overlay.add_request(slot, new)
        self.rope.apply_staged_writes()
        self.overlay.apply_staged_writes()
        # Its mask lives on the host, which no graph can capture. Replay grants it ready indices on the device.
        self.media_tokens = {"eager": batch.is_media.pin_memory(), "replay": batch.is_media.nonzero()[:, 0].cuda()}

    def positions(self) -> Tensor:
        batch = self.batch
        self.rope.prepare_positions(batch.idx_mapping, batch.query_start_loc, batch.prefill_lens, batch.token_indices)
        return self.rope.get_positions(batch.num_tokens)

    def step(self, mode: str) -> tuple[Tensor, Tensor]:
        batch = self.batch
        embeds = functional.embedding(batch.input_ids, self.weight)
        self.buffer[: batch.num_tokens] = self.code.merge(embeds, batch.media, self.media_tokens[mode])
        self.overlay.apply(batch, batch.num_computed_tokens, self.buffer)
        return self.buffer[: batch.num_tokens], self.positions()


@torch.compile(fullgraph=True, dynamic=False)
def _plain_step(
    embeds: Tensor,
    positions: Tensor,
    weight: Tensor,
    pool: Tensor,
    row_of: Tensor,
    table: Tensor,
    ids: Tensor,
    slots: Tensor,
    starts: Tensor,
    done: Tensor,
) -> tuple[Tensor, Tensor]:
    token = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
    request = torch.bucketize(token, starts, right=True) - 1
    slot = slots[request]
    index = done[slot] + token - starts[request]
    row = row_of[slot, index]
    embeds.copy_(torch.where(row[:, None] >= 0, pool[row.clamp(min=0)], weight[ids]))
    positions.copy_(table[:, slot, index])
    return embeds, positions


def compiled_step(batch: Batch, weight: Tensor) -> Step:
    """Plain PyTorch over dense per-slot tables and one pool of rows, into buffers that it keeps, as we do."""
    row_of = torch.full((NUM_SLOTS, MAX_MODEL_LEN), -1, dtype=torch.int32)
    table = torch.zeros(3, NUM_SLOTS, MAX_MODEL_LEN, dtype=torch.int32)
    pool, used = weight.new_zeros(2 * MAX_TOKENS, HIDDEN), 0
    for slot, request in batch.requests.items():
        table[:, slot] = torch.arange(MAX_MODEL_LEN) + request.delta
        table[:, slot, : request.positions.size(1)] = request.positions
        for offset, rows in request.rows:
            row_of[slot, offset : offset + len(rows)] = torch.arange(used, used + len(rows))
            pool[used : used + len(rows)] = rows
            used += len(rows)
    tables = row_of.to(weight.device), table.to(weight.device)
    ragged = batch.input_ids, batch.idx_mapping, batch.query_start_loc, batch.num_computed_tokens
    buffers = weight.new_empty(batch.num_tokens, HIDDEN), weight.new_empty(3, batch.num_tokens, dtype=torch.int64)
    return functools.partial(_plain_step, *buffers, weight, pool, *tables, *ragged)


def race_positions(work: str, batch: Batch, vllm: Vllm) -> Iterator[Figure]:
    rope = admitted(RopeState, batch)

    def ours() -> Tensor:
        rope.prepare_positions(batch.idx_mapping, batch.query_start_loc, batch.prefill_lens, batch.num_computed_tokens)
        return rope.get_positions(batch.num_tokens)

    require_equal("vLLM", vllm.positions(), ours())
    source = torch.zeros(3, batch.num_tokens, dtype=torch.int64, device="cuda")
    contenders = {"prelayer": ours, "floor": copy_floor(source.clone(), source), "vLLM": vllm.positions}
    for mode in ("eager", "replay"):
        yield from race(f"positions, {work}", mode, contenders, cuda=True)


def race_steps(hidden: int, device: torch.device) -> Iterator[Figure]:
    """The peers run at the main hidden size alone."""
    cuda, with_peers = device.type == "cuda", hidden == HIDDEN
    weight = torch.empty(VOCAB, hidden, dtype=DTYPE, device=device).uniform_(-1, 1)
    for work, requests in step_workloads(hidden, device).items():
        batch = Batch(requests, device)
        source = weight[: batch.num_tokens].clone()
        ours, triton = our_steps(batch, weight)
        expected = [tensor.clone() for tensor in ours()]
        others = {"Triton": triton} if cuda else {}
        if with_peers:
            others["torch.compile"] = compiled_step(batch, weight)
        vllm = Vllm(batch, weight) if cuda and with_peers else None
        for mode in ["eager"] * with_peers + ["replay"] * cuda:
            if vllm is not None:
                others["vLLM"] = functools.partial(vllm.step, mode)
            for name, step in others.items():
                for shared_with_triton in ours():
                    shared_with_triton.fill_(-1)
                for got, wanted in zip(step(), expected, strict=True):
                    require_equal(name, got, wanted)
            contenders = {"prelayer": ours, "floor": copy_floor(source.clone(), source), **others}
            if not any(request.rows for request in requests):
                ids, rows = batch.input_ids, torch.empty_like(source)
                lookups = (
                    functools.partial(torch.index_select, weight, 0, ids, out=rows),
                    functools.partial(functional.embedding, ids.long(), weight),
                )
                contenders["lookup alone"] = lookups
            label = f"step, {work}" if with_peers else f"step, {work}, hidden {hidden}"
            yield from race(label, mode, contenders, cuda, 2 * source.nbytes)
        if vllm is not None and work.startswith("video"):
            yield from race_positions(work, batch, vllm)


def run(device: torch.device) -> Iterator[Figure]:
    for hidden in (HIDDEN, 576, 8192) if device.type == "cuda" else (HIDDEN,):
        yield from race_steps(hidden, device)
