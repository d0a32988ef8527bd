"""Greedy generation for a batch of mixed requests, on transformers' continuous-batching engine."""

import dataclasses
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers import GenerationConfig

from prelayer._checks import bounded, bounded_each, show
from prelayer.adapters.managers import LRUCacheWorkerPromptAdapterManager
from prelayer.adapters.schema import PromptAdapterConfig, PromptAdapterRequest
from prelayer.integrations.continuous_batching import InputHook, NoFreeSlotError
from prelayer.integrations.engine import batching_config, hooked_engine, next_output
from prelayer.state.rows import check_rows


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt, in the order the model reads it: `adapter` or `soft_prompt`, `prompt_embeds`, then `token_ids`.

    An `adapter` is read from its files when its turn comes.
    """

    token_ids: Sequence[int] = ()
    soft_prompt: Tensor | None = None
    prompt_embeds: Tensor | None = None
    adapter: PromptAdapterRequest | None = None


@dataclasses.dataclass
class Result:
    """The generated tokens, or why there are none."""

    token_ids: list[int] = dataclasses.field(default_factory=list)
    error: str | None = None


class _Prompt(NamedTuple):
    token_ids: list[int]  # with placeholders under the adapter and the rows
    rows: list[tuple[int, Tensor]]
    adapter: PromptAdapterRequest | None

    @property
    def adapter_id(self) -> int:
        return 0 if self.adapter is None else self.adapter.prompt_adapter_id


class _Gate:
    """Admits prompts to the hook, for as long as their adapters have a place on the device."""

    def __init__(self, hook: InputHook, max_adapters: int) -> None:
        state = hook.state
        config = PromptAdapterConfig(max_adapters, prompt_adapter_dtype=state.dtype)
        self._hook, self._max_adapters = hook, max_adapters
        self._adapters = LRUCacheWorkerPromptAdapterManager(1, state.max_num_tokens, state.device, config)
        self._in_use: Counter[PromptAdapterRequest] = Counter()

    def admit(self, prompt: _Prompt) -> list[int]:
        rows, adapter = prompt.rows, prompt.adapter
        if adapter is not None:
            if adapter not in self._in_use:
                if len(self._in_use) == self._max_adapters:
                    raise NoFreeSlotError(f"max_adapters is {self._max_adapters}, and that many are in use")
                try:
                    self._adapters.set_active_adapters([*self._in_use, adapter], None)
                except RuntimeError as error:
                    raise ValueError(str(error)) from error
            soft_prompt = self._adapters.get_rows(prompt.adapter_id)
            check_rows(f"adapter {adapter.prompt_adapter_local_path}", soft_prompt, self._hook.state.hidden_size)
            rows = [*rows, (0, soft_prompt)]
        ids = self._hook.admit(prompt.token_ids, rows)
        if adapter is not None:
            self._in_use[adapter] += 1
        return ids

    def release(self, prompt: _Prompt, admitted_ids: list[int]) -> None:
        self._hook.release(admitted_ids)
        if prompt.adapter is not None:
            self._in_use[prompt.adapter] -= 1
            if not self._in_use[prompt.adapter]:
                del self._in_use[prompt.adapter]


def generate(
    model: Any,
    requests: Sequence[Request],
    *,
    max_new_tokens: int = 32,
    max_batch_tokens: int = 256,
    eos_token_id: int | Sequence[int] | None = None,
    compile: bool = True,
    page_size: int = 16,
    max_row_sets: int = 256,
    max_adapters: int = 64,
    on_progress: Callable[[int], object] | None = None,
) -> list[Result]:
    """A result per request, in order. A bad request fails alone.

    Args:
        model: A transformers causal language model.
        max_batch_tokens: The most tokens in a step. Longer prompts are prefilled in chunks.
        eos_token_id: Tokens that end a request. With None, every request runs to `max_new_tokens`.
        compile: Run the steps under torch.compile.
        page_size: Tokens in a block of the KV cache, the unit in which prefixes are shared.
        max_row_sets: Different soft prompts and embeddings on the device at once. Other requests wait.
        max_adapters: Different adapters loaded at once. Requests for others wait.
        on_progress: Called with how many more of the `len(requests) * max_new_tokens` tokens are settled.
    """
    bounded("max_new_tokens", max_new_tokens, 1)
    bounded("page_size", page_size, 4)
    bounded("max_adapters", max_adapters, 1)
    report = on_progress or (lambda count: None)
    results = [Result() for _ in requests]

    def fail(index: int, error: object) -> None:
        report(max_new_tokens - len(results[index].token_ids))
        results[index] = Result(error=str(error))

    prompts: dict[int, _Prompt] = {}
    adapters: dict[int, PromptAdapterRequest] = {}
    for index, request in enumerate(requests):
        try:
            prompts[index] = _lay_out(request, model, max_new_tokens, adapters)
        except (TypeError, ValueError) as error:
            fail(index, error)
    if not prompts:
        return results
    # An adapter's requests go in together, so it is loaded once, and none waits behind a place it does not need.
    turn = {adapter_id: i for i, adapter_id in enumerate([0, *adapters])}
    waiting = deque(sorted(prompts, key=lambda index: turn[prompts[index].adapter_id]))

    lengths = [len(prompt.token_ids) + max_new_tokens for prompt in prompts.values()]
    batching = batching_config(model.device, lengths, max_batch_tokens, page_size, compile)
    eos = -1 if eos_token_id is None else eos_token_id if isinstance(eos_token_id, int) else list(eos_token_id)
    generation = GenerationConfig(do_sample=False, max_new_tokens=max_new_tokens, eos_token_id=eos)
    running: dict[int, list[int]] = {}

    def admit_waiting() -> None:
        while waiting:
            index = waiting[0]
            try:
                running[index] = gate.admit(prompts[index])
                if manager.add_request(running[index], request_id=str(index), streaming=bool(on_progress)) is None:
                    gate.release(prompts[index], running.pop(index))
                    fail(index, f"transformers' engine stopped: {manager.background_thread_status.fatal_error}")
            except NoFreeSlotError:
                return
            except (TypeError, ValueError) as error:
                fail(index, error)
            waiting.popleft()

    with hooked_engine(model, generation, batching, max_row_sets) as (manager, hook):
        gate = _Gate(hook, max_adapters)
        admit_waiting()
        manager.start()  # only now, so that the first step finds a full batch
        while running:
            output = next_output(manager)
            index = int(output.request_id)
            result = results[index]
            report(len(output.generated_tokens) - len(result.token_ids))
            result.token_ids = list(output.generated_tokens)
            if output.error is not None:
                fail(index, output.error)
            elif output.is_finished():
                report(max_new_tokens - len(result.token_ids))
            else:
                continue
            gate.release(prompts[index], running.pop(index))
            admit_waiting()
    return results


def _lay_out(request: Request, model: Any, max_new_tokens: int, adapters: dict[int, PromptAdapterRequest]) -> _Prompt:
    """`adapters` gathers the first request for each id."""
    if not isinstance(request, Request):
        raise TypeError(f"each of requests must be a Request, got {show(request)}")
    vocab_size, hidden_size = model.get_input_embeddings().weight.shape
    ids: list[int] = []
    adapter = request.adapter
    if adapter is not None:
        if not isinstance(adapter, PromptAdapterRequest):
            raise TypeError(f"adapter must be a PromptAdapterRequest, got {show(adapter)}")
        if request.soft_prompt is not None:
            raise ValueError("give adapter or soft_prompt, not both")
        adapter.check_same_adapter(adapters.setdefault(adapter.prompt_adapter_id, adapter))
        adapter = adapters[adapter.prompt_adapter_id]
    num_virtual = 0 if adapter is None else adapter.prompt_adapter_num_virtual_tokens
    rows = []
    for name, tensor in (("soft_prompt", request.soft_prompt), ("prompt_embeds", request.prompt_embeds)):
        if tensor is not None:
            check_rows(name, tensor, hidden_size)
            rows.append((num_virtual + len(ids), tensor))
            ids += [0] * len(tensor)
    ids += bounded_each("token_ids", request.token_ids, 0, vocab_size - 1)
    length = num_virtual + len(ids)
    if not length:
        raise ValueError("the prompt is empty")
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is not None and length + max_new_tokens > limit:
        raise ValueError(
            f"the prompt's {length} tokens and max_new_tokens={max_new_tokens} exceed the model's "
            f"max_position_embeddings of {limit}"
        )
    return _Prompt([0] * num_virtual + ids, rows, adapter)
