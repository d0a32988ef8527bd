"""Runs a short prompt through the cache and the kernels that a job will use, beside the model's own forward pass."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from prelayer.integrations.transformers.generation.pager import Pager
from prelayer.integrations.transformers.generation.probe import NUM_TOKENS, RefusalError, Traits, probe_ids
from prelayer.integrations.transformers.generation.runner import MAX_RUNNING, Runner, pages_single_tokens
from prelayer.positions.layout import Layout

_CHUNKS = (NUM_TOKENS // 2, NUM_TOKENS // 2 - 1, 1)  # with no past, with one, and as in decoding


def own_logits(model: Any) -> Tensor:
    logits: Tensor = model(input_ids=probe_ids(model), use_cache=False).logits[0]
    return logits


def rehearse(model: Any, traits: Traits, page_size: int, text: Layout, expected: Tensor) -> bool:
    """Raises unless the steps give `expected`, from `own_logits`. Returns whether decoding waits for the GPU."""
    weight = model.get_input_embeddings().weight
    pager = Pager(traits.layers.cached, weight, page_size, NUM_TOKENS, 1)
    runner = Runner(model, traits, pager, NUM_TOKENS, text)
    pager.add(0, probe_ids(model)[0].tolist())
    for size in _CHUNKS:
        (chunk,) = chunks = pager.schedule(size)
        with _noting_waits(weight.is_cuda) as waits:
            if size == 1 and pages_single_tokens(traits, weight.device):  # experts pick their kernels by the batch
                runner.run(chunks, chunk.token_ids, [0], padding=MAX_RUNNING - 1)
            logits = runner.run(chunks, chunk.token_ids, [0])[0]
        pager.advance(chunks)
        ours, theirs = (t.float() - t.float().mean() for t in (logits, expected[chunk.past + size - 1]))
        if not (gap := float((ours - theirs).norm() / theirs.norm().clamp(min=1e-20))) <= _tolerance(weight):
            raise RefusalError(f"its logits through a paged cache differ from its own by {gap:.1%}")
    return any("synchroniz" in str(wait.message) and "prototype" not in str(wait.message) for wait in waits)


def _tolerance(weight: Tensor) -> float:
    """In 16 bits, rounding can send a token to another expert, so only a gross fault shows: noise gives 1.4."""
    if weight.element_size() == 2:
        return 0.5
    is_rounded = weight.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return 0.05 if is_rounded else 1e-3


@contextmanager
def _noting_waits(is_cuda: bool) -> Iterator[list[warnings.WarningMessage]]:
    if not is_cuda:
        yield []
        return
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode(mode)
