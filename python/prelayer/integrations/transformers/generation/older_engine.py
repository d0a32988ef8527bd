"""Serves text, rows and soft prompts greedily on a transformers that has no `Pager`, through its own manager."""

import dataclasses
import gc
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from prelayer.integrations.transformers import internals
from prelayer.integrations.transformers.generation.hook import InputHook
from prelayer.integrations.transformers.generation.prompts import Prompt
from prelayer.integrations.transformers.generation.runner import MAX_RUNNING
from prelayer.integrations.transformers.generation.sizes import Sizes

_FIELDS = {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
# Compiled steps are padded, by default to 64 tokens that attend to 16,384. That limits the number of CUDA graphs;
# on a CPU it is only more work.
_CPU_PADDING = {"q_padding_interval_size": 8, "kv_padding_interval_size": 64, "use_cuda_graph": False}


class OlderEngine:
    """It has the methods of `Engine`."""

    def __init__(self, model: Any, sizes: Sizes, cache_tokens: int, compile: bool) -> None:
        batching = ContinuousBatchingConfig(
            **{"page_size" if "page_size" in _FIELDS else "block_size": sizes.page_size},
            **(_CPU_PADDING if model.device.type == "cpu" else {}),
            num_blocks=cache_tokens * 5 // 4 // sizes.page_size + 5,  # the scheduler admits nothing into the last 15%
            max_batch_tokens=sizes.max_batch_tokens,
            default_compile_level=int(compile),
        )
        self.prefilling: dict[Prompt, int] = {}
        self._running: dict[int, tuple[Prompt, list[int], list[int]]] = {}  # the admitted ids, and the tokens so far
        self._is_started = False
        with ExitStack() as stack:
            self._hook = InputHook(model, max_batch_tokens=sizes.max_batch_tokens, max_row_sets=MAX_RUNNING)
            stack.callback(self._hook.remove)
            _keep_from_flash(stack, model, batching)
            generation = GenerationConfig(do_sample=False, max_new_tokens=1, eos_token_id=-1)
            self._manager = model.init_continuous_batching(generation, batching)
            self._undo = stack.pop_all()

    def add(self, prompt: Prompt) -> None:
        ids = self._hook.admit(prompt.token_ids, [(span.runs[0][0], span.source) for span in prompt.spans])  # type: ignore[misc]
        self._running[prompt.number] = prompt, ids, []
        self.prefilling[prompt] = 0  # its manager steps by itself, so it must never run dry
        self._manager.add_request(ids, str(prompt.number), prompt.max_new_tokens, streaming=True)

    def remove(self, number: int) -> None:
        prompt, ids, tokens = self._running.pop(number)
        if len(tokens) < prompt.max_new_tokens:
            self._manager.cancel_request(str(number))
        self._hook.release(ids)

    def step(self) -> Iterator[tuple[int, int]]:
        if not self._is_started:  # only now, so that the first step finds a full batch
            self._manager.start()
            self._is_started = True
        while (output := self._manager.get_result(timeout=0.5)) is None:
            if not self._manager.is_running():
                raise RuntimeError(f"transformers' engine stopped: {internals.fatal_error(self._manager)}")
        number = int(output.request_id)
        if output.error is not None and number in self._running:
            raise RuntimeError(f"transformers' engine stopped: {output.error}")
        while number in self._running:
            prompt, _, tokens = self._running[number]
            if len(tokens) >= len(output.generated_tokens):
                return
            self.prefilling.pop(prompt, None)
            tokens.append(output.generated_tokens[len(tokens)])
            yield number, tokens[-1]

    def close(self) -> None:
        with self._undo:
            if self._is_started:
                self._manager.stop(block=False, hard_stop=True)
                self._manager.cancel_request("")  # an idle manager sleeps through a stop, but wakes for this
                self._manager.join(time.perf_counter())
            self._manager.destroy()
            gc.collect()  # the cache, which its thread still held during `stop`
            self._hook.state.check()


def _keep_from_flash(stack: ExitStack, model: Any, batching: Any) -> None:
    """The manager switches to flash attention if that is installed, even on a CPU and, in 5.17, in float32."""
    own = internals.attention_name(model.config)
    stack.callback(model.set_attn_implementation, own)
    if own not in ("sdpa", "eager") or (model.device.type == "cuda" and model.dtype != torch.float32):
        return
    if "auto_switch_to_flash" in _FIELDS:
        batching.auto_switch_to_flash = False
    else:
        model.set_attn_implementation(f"paged|{own}")
