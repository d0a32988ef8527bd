"""Everything that a job changes in the model and the process, and its undoing."""

import functools
import gc
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from prelayer.integrations.transformers.generation import attention, fused, probe, tuning
from prelayer.integrations.transformers.generation.probe import Traits
from prelayer.integrations.transformers.generation.rehearsal import own_logits, rehearse
from prelayer.integrations.transformers.generation.runner import pages_single_tokens
from prelayer.integrations.transformers.generation.sizes import Sizes
from prelayer.positions.layout import Layout

# Python 3.12 counts its few hundred immortal objects as frozen.
_FROZEN_BY_PYTHON = 10_000


@contextmanager
def set_for_job(model: Any, traits: Traits, sizes: Sizes, text: Layout, compile: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for context in (torch.no_grad(), probe.evaluating(model), without_cudnn_attention(), _old_objects_frozen()):
            stack.enter_context(context)
        if model.device.type == "cuda":
            stack.enter_context(_on_own_stream(model.device))
        expected = own_logits(model) if traits.waits_for_gpu is None else None
        stack.enter_context(tuning.tuned(model, pages_single_tokens(traits, model.device), compile))
        stack.enter_context(probe.attending_with(attention.NAME, model))
        if expected is not None:
            with probe.refusing(model), fused.at_any_size():
                traits.waits_for_gpu = rehearse(model, traits, sizes.page_size, text, expected)
        _warn_if_slow(model, traits)
        if compile:
            stack.enter_context(tuning.compiled(model))
        yield


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN builds a plan for each new shape, and nearly every step has one."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """A full collection of garbage walks all of torch and transformers, which outlasts many steps."""
    if gc.get_freeze_count() > _FROZEN_BY_PYTHON:  # the program has frozen its heap, and it must stay so
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def _on_own_stream(device: torch.device) -> Iterator[None]:
    """A graph cannot be captured on the default stream, which is left to the workers' uploads."""
    torch.cuda.current_stream(device).synchronize()
    with torch.cuda.device(device), torch.cuda.stream(side_stream(device)):
        try:
            yield
        finally:
            side_stream(device).synchronize()


@functools.cache
def side_stream(device: torch.device, is_urgent: bool = False) -> torch.cuda.Stream:
    """The same for all jobs, since torch keeps freed memory for the stream that used it."""
    return torch.cuda.Stream(device, priority=-int(is_urgent))


def _warn_if_slow(model: Any, traits: Traits) -> None:
    if model.device.type != "cuda":
        return
    if not traits.layers.is_direct:
        reason = "its attention does not read keys and values as they are cached"
    elif not pages_single_tokens(traits, model.device):
        reason = "the paged kernel needs a GPU of compute capability 8.0"
    elif traits.waits_for_gpu:
        reason = "it reads values back from the GPU in every step"
    else:
        return
    warnings.warn(f"{type(model).__name__} decodes without CUDA graphs, and so more slowly: {reason}", stacklevel=1)
