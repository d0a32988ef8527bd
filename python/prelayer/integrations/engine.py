"""Sizes, starts and stops transformers' continuous-batching engine for one job."""

import dataclasses
import gc
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import ContinuousBatchingConfig

from prelayer._checks import bounded
from prelayer.integrations.continuous_batching import InputHook

_FIELDS = {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
# The engine would otherwise fill most of the machine's memory with cache. Requests queue for what is left.
_MAX_CACHE_TOKENS = 32768
# Compiled steps are padded, by default to 64 tokens that attend to 16,384. That limits the number of CUDA graphs;
# on a CPU it is only more work.
_CPU_PADDING = {"q_padding_interval_size": 8, "kv_padding_interval_size": 64, "use_cuda_graph": False}
# Python 3.12 counts its few hundred immortal objects as frozen.
_FROZEN_BY_PYTHON = 10_000


def batching_config(
    device: torch.device, lengths: list[int], max_batch_tokens: int, page_size: int, compile: bool
) -> Any:
    """`lengths` has the most tokens that each request can reach."""
    pages = [math.ceil(length / page_size) + 1 for length in lengths]
    wanted = max(min(sum(pages), _MAX_CACHE_TOKENS // page_size), max(pages))
    return ContinuousBatchingConfig(
        **{"page_size" if "page_size" in _FIELDS else "block_size": page_size},
        **(_CPU_PADDING if device.type == "cpu" else {}),
        num_blocks=math.ceil(wanted * 1.25) + 4,  # the scheduler admits nothing into the last 15%
        max_batch_tokens=bounded("max_batch_tokens", max_batch_tokens, 1),
        default_compile_level=int(compile),
    )


@contextmanager
def hooked_engine(model: Any, generation: Any, batching: Any, max_row_sets: int) -> Iterator[tuple[Any, InputHook]]:
    """The engine's manager, not yet started, and its hook. Leave the block once every request has ended."""
    hook = InputHook(model, max_batch_tokens=batching.max_batch_tokens, max_row_sets=max_row_sets)
    try:
        with without_cudnn_attention(), _flash_only_where_it_runs(model, batching), _collecting_new_garbage_only():
            manager = model.init_continuous_batching(generation, batching)
            try:
                yield manager, hook
                _stop_idle(manager)
            finally:
                if manager.is_running():
                    manager.stop(block=True, hard_stop=True)
                manager.destroy()
        hook.state.check()
    finally:
        hook.remove()


def next_output(manager: Any) -> Any:
    while (output := manager.get_result(timeout=0.5)) is None:
        if not manager.is_running():
            cause = manager.background_thread_status.fatal_error
            raise RuntimeError(f"transformers' engine stopped: {cause}") from cause
    return output


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN builds a plan for each new shape, and the number of cached tokens is new at every step."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def _flash_only_where_it_runs(model: Any, batching: Any) -> Iterator[None]:
    """The engine switches to flash attention if that is installed, even on a CPU and, in 5.17, in float32."""
    own = model.config._attn_implementation
    if own not in ("sdpa", "eager") or (model.device.type == "cuda" and model.dtype != torch.float32):
        yield
    elif "auto_switch_to_flash" in _FIELDS:
        batching.auto_switch_to_flash = False
        yield
    else:
        model.set_attn_implementation(f"paged|{own}")
        try:
            yield
        finally:
            model.set_attn_implementation(own)


@contextmanager
def _collecting_new_garbage_only() -> Iterator[None]:
    """The engine collects garbage as it stops. Walking all of torch and transformers for that outlasts many steps."""
    if gc.get_freeze_count() > _FROZEN_BY_PYTHON:  # the program has frozen its heap, and it must stay so
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _stop_idle(manager: Any) -> None:
    """An idle engine sleeps through a request to stop, but wakes for a cancellation."""
    manager.stop(block=False, hard_stop=True)
    manager.cancel_request("")
    manager.join(time.perf_counter())
    gc.collect()  # the cache, which its thread still held during `stop`
