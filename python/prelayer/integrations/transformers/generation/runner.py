"""Runs the model on one ragged step, and replays decoding steps as CUDA graphs."""

import inspect
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from prelayer.integrations.transformers.generation.attention import StepAttention, attending
from prelayer.integrations.transformers.generation.batch import Batch
from prelayer.integrations.transformers.generation.pager import Chunk, Pager
from prelayer.integrations.transformers.generation.probe import Traits
from prelayer.ops import attention as kernels
from prelayer.patching import internals
from prelayer.positions.layout import Layout
from prelayer.state.input_state import InputState

MAX_RUNNING = 256
# Reading the weights takes as long for few rows as for many, and each graph costs a capture. So there are few.
_GRAPH_ROWS = (16, 64, 128, 192, MAX_RUNNING)
_PATIENCE = 48  # steps
_CAPTURE_ROOM = 2**32  # bytes: several times the logits of MAX_RUNNING rows, in float32 and of a large vocabulary

Rows = Sequence[tuple[int, Tensor]]


def pages_single_tokens(traits: Traits, device: torch.device) -> bool:
    return traits.layers.is_direct and kernels.has_fast_kernels(device)


class Runner:
    """Owns the rows and positions of MAX_RUNNING slots. `text` is a layout of the model's axes and position dtype."""

    def __init__(self, model: Any, traits: Traits, pager: Pager, max_batch_tokens: int, text: Layout) -> None:
        embedding = model.get_input_embeddings()
        weight = embedding.weight
        self._model, self._traits, self._pager = model, traits, pager
        self._sizes = MAX_RUNNING, max(max_batch_tokens, MAX_RUNNING)
        scale = getattr(embedding, "embed_scale", None) if traits.takes_rows else None
        self._state = InputState(weight, *self._sizes, text.num_dims, scale, text.dtype)
        self._deep: InputState | None = None  # the levels of deepstack features, side by side
        self._deep_slots: set[int] = set()
        self._is_paged = pages_single_tokens(traits, weight.device)
        self._uses_flash = traits.layers.fits_flash and kernels.runs_flash(weight)
        self._uses_graphs = self._is_paged and weight.is_cuda and traits.waits_for_gpu is False
        self._graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self._wanted: Counter[int] = Counter()
        self._has_run = False
        self._pool = torch.cuda.graph_pool_handle() if self._uses_graphs else None
        self._picks_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self.tokens = torch.zeros(MAX_RUNNING, dtype=torch.int64, device=weight.device)  # of the last step, by row

    def set_layout(self, slot: int, layout: Layout | None) -> None:
        self._state.add_request(slot, layout)

    def set_rows(self, slot: int, rows: Rows) -> None:
        """A tensor that is wider than the model has deepstack levels after its rows."""
        width = self._state.hidden_size
        self._state.set_rows(slot, [(offset, tensor[:, :width]) for offset, tensor in rows])
        levels = [(offset, tensor[:, width:]) for offset, tensor in rows if tensor.size(1) > width]
        if levels and self._deep is None:
            self._deep = InputState(torch.zeros_like(levels[0][1][:1]), *self._sizes, vocab_range=(0, 0))
        if self._deep is not None and (levels or slot in self._deep_slots):
            self._deep.set_rows(slot, levels)
            (self._deep_slots.add if levels else self._deep_slots.discard)(slot)

    def run(self, chunks: Sequence[Chunk], token_ids: list[int], slots: list[int], padding: int = 0) -> Tensor:
        """Queues a step. Returns the logits of each chunk's last token, and puts their best in `tokens`.

        An id of -1 - i stands for `tokens[i]`, which the host need not have seen yet. `padding` rows let an eager
        step of paged tokens stand in for a graph's.
        """
        is_deep = not self._deep_slots.isdisjoint(slots)
        # The first step is eager in any case: cuBLAS cannot set itself up inside a capture.
        has_graph = self._uses_graphs and self._has_run and not is_deep and len(token_ids) == len(chunks)
        num_rows = self._graph_rows(len(chunks)) if has_graph else len(chunks) + padding
        batch = Batch(self._pager, chunks, self._is_paged, not self._uses_flash, num_rows - len(chunks))
        batch.put("ids", token_ids)
        batch.put("slots", slots)
        self._has_run = True
        if not has_graph:
            batch.send(self.tokens.device)
            return self._forward(batch, is_deep)
        if (key := (num_rows, batch.table_width)) not in self._graphs:
            self._graphs[key] = self._capture(batch)
        graph, inputs, logits = self._graphs[key]
        batch.send(self.tokens.device, into=inputs)
        graph.replay()
        return logits

    def _graph_rows(self, count: int) -> int:
        """A capture costs about ten steps. So a larger graph serves until a smaller one has been wanted for long."""
        best = next(rows for rows in _GRAPH_ROWS if rows >= count)
        self._wanted[best] += 1
        captured = [rows for rows, _ in self._graphs if rows >= count]
        return min(captured) if captured and self._wanted[best] < _PATIENCE else best

    def _capture(self, batch: Batch) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        """The graph, and its input and output. `torch.cuda.graph` would always wait for the GPU and empty its cache."""
        # A capture needs new memory. During one, torch cannot free what it has cached, such as earlier jobs' graphs.
        if torch.cuda.mem_get_info(self.tokens.device)[0] < _CAPTURE_ROOM:
            torch.cuda.empty_cache()
        inputs, graph = batch.send(self.tokens.device), torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            return graph, inputs, self._forward(batch, False)
        finally:
            graph.capture_end()

    def check(self) -> None:
        self._state.check()

    def _forward(self, batch: Batch, is_deep: bool) -> Tensor:
        ids = batch["ids"]
        ids = torch.where(ids < 0, self.tokens[(-1 - ids).clamp(min=0)], ids)
        step = ids, batch["slots"], batch["starts"], batch["indices"]
        embeds, positions = self._state.prepare(*step, per_token=True)
        inputs = {"inputs_embeds": embeds[None]} if self._traits.takes_rows else {"input_ids": ids[None]}
        inputs["position_ids"] = positions[:, None] if len(positions) > 1 else positions
        if self._picks_logits:
            inputs["logits_to_keep"] = batch["last"]
        attention = StepAttention(self._traits.layers, self._pager, batch, self._uses_flash)
        with ExitStack() as stack:
            stack.enter_context(attending(attention))
            if is_deep and self._deep is not None:
                self._add_levels(stack, self._deep.prepare(*step, per_token=True)[0].split(embeds.size(1), 1))
            logits: Tensor = self._model(**inputs, cache=attention, use_cache=False).logits[0]
        if not self._picks_logits:
            logits = logits[batch["last"]]
        torch.argmax(logits, 1, out=self.tokens[: len(logits)])
        return logits

    def _add_levels(self, stack: ExitStack, levels: Sequence[Tensor]) -> None:
        """The decoder adds each level where it would. Ours have a row for every token, of zeros under text."""

        def give(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, {**kwargs, "deepstack_visual_embeds": levels}

        decoder = self._model.get_decoder()
        stack.enter_context(decoder.register_forward_pre_hook(give, with_kwargs=True))
        stack.enter_context(internals.replaced(decoder, internals.ADD_DEEPSTACK, lambda x, mask, level: x + level))
