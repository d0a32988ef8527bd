"""`generate`: a job for a list of requests, with all its results at the end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from prelayer._checks import show
from prelayer.adapters.schema import PromptAdapterRequest
from prelayer.integrations.transformers.generation.job import Job
from prelayer.integrations.transformers.generation.requests import Options, Request, Result


def generate(
    model: Any,
    requests: Sequence[Request],
    *,
    max_new_tokens: int = 32,
    max_batch_tokens: int | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    compile: bool = False,
    page_size: int | None = None,
    max_row_sets: int = 256,
    max_adapters: int = 64,
    on_progress: Callable[[int], object] | None = None,
    max_cache_tokens: int | None = None,
    seed: int | None = None,
) -> list[Result]:
    """A result per request, in order. A bad request fails alone; a model that cannot be served raises ValueError.

    Args:
        model: A transformers causal language model, or vision-language model.
        max_new_tokens: For requests that have none of their own.
        max_batch_tokens: The most tokens in a step. Longer prompts are prefilled in chunks. None fits the device.
        eos_token_id: Tokens that end a request. With None, every request runs to its `max_new_tokens`.
        compile: Run the model's feed-forward blocks under torch.compile.
        page_size: Tokens in a block of the KV cache, the unit in which prefixes are shared. None fits the device.
        max_row_sets: Different soft prompts and embeddings on the device at once. Other requests wait.
        max_adapters: Different adapters on the device at once. Requests for others wait.
        on_progress: Called with how many more tokens are settled, of each request's `max_new_tokens` in all.
        max_cache_tokens: The most tokens in the KV cache. None fits the job and the free memory.
        seed: Makes sampled requests repeat. torch's own generators are neither read nor changed.
    """
    options = Options(
        max_new_tokens=max_new_tokens,
        max_batch_tokens=max_batch_tokens,
        max_cache_tokens=max_cache_tokens,
        eos_token_id=eos_token_id,
        compile=compile,
        page_size=page_size,
        max_row_sets=max_row_sets,
        max_adapters=max_adapters,
        seed=seed,
    )
    results: dict[int, Result] = {}
    asked = (getattr(request, "max_new_tokens", None) for request in requests)
    budgets = [count if isinstance(count, int) and count > 0 else max_new_tokens for count in asked]
    unsettled = sum(budgets)

    def settle(count: int) -> None:
        nonlocal unsettled
        unsettled -= count
        if on_progress and count:
            on_progress(count)

    def keep(index: int, result: Result) -> None:
        results[index] = result
        settle(budgets[index] - len(result.token_ids))

    job = Job(model, options, keep, settle)
    adapters: dict[int, PromptAdapterRequest] = {}
    turns = {}
    for index, request in enumerate(requests):
        try:
            turns[index] = _turn(request, adapters)
        except (TypeError, ValueError) as error:
            keep(index, Result(error=str(error)))
    order = sorted(turns, key=turns.__getitem__)
    try:
        job.run(((index, functools.partial(requests.__getitem__, index)) for index in order), len(order))
    except RuntimeError as error:  # the answers that are finished stay good
        settle(unsettled)
        results = {
            index: results.get(index) or Result(error=f"the job stopped: {error}") for index in range(len(requests))
        }
    return [results[index] for index in range(len(requests))]


def _turn(request: Request, adapters: dict[int, PromptAdapterRequest]) -> int:
    """An adapter's requests go in together, so it is read once. `adapters` gathers the first request for each id."""
    if not isinstance(request, Request):
        raise TypeError(f"each of requests must be a Request, got {show(request)}")
    if (adapter := request.adapter) is None:
        return 0
    if not isinstance(adapter, PromptAdapterRequest):
        raise TypeError(f"adapter must be a PromptAdapterRequest, got {show(adapter)}")
    adapter.check_same_adapter(adapters.setdefault(adapter.prompt_adapter_id, adapter))
    return adapter.prompt_adapter_id
