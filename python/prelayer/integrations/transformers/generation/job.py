"""A whole job: lets prompts into the engine as there is room, and ends them."""

import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from typing import Any

from prelayer.integrations.transformers.generation import pager as paging
from prelayer.integrations.transformers.generation.engine import Engine
from prelayer.integrations.transformers.generation.loader import Loader, Task
from prelayer.integrations.transformers.generation.media import text_layout
from prelayer.integrations.transformers.generation.probe import examine, unwrapped
from prelayer.integrations.transformers.generation.prompts import Prompt, PromptMaker
from prelayer.integrations.transformers.generation.requests import Options, Request, Result
from prelayer.integrations.transformers.generation.runner import MAX_RUNNING
from prelayer.integrations.transformers.generation.setting import set_for_job
from prelayer.integrations.transformers.generation.sizes import Sizes
from prelayer.integrations.transformers.generation.towers import Towers

_STEPS_AHEAD = 2  # how many steps' tokens the loader keeps ready
_WAIT_IF_IDLE, _WAIT_IF_RUNNING = 0.5, 0.02  # seconds that a step waits for prompts to fill it
# A step with a prompt in it has no CUDA graph. So a full engine takes new requests many at a time.
_MIN_WAVE = MAX_RUNNING // 8


class Job:
    """Making one raises ValueError for a model that cannot be served. `on_tokens` is told of each step's count."""

    def __init__(
        self,
        model: Any,
        options: Options,
        on_result: Callable[[int, Result], object],
        on_tokens: Callable[[int], object],
    ) -> None:
        paging.require_names(paging.PAGER_NAMES)
        self._model = model = unwrapped(model)
        self._options, self._on_result, self._on_tokens = options, on_result, on_tokens
        self._eos = set(options.eos_token_ids)
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._traits, self._text = examine(model), text_layout(model)
        self._sizes = Sizes(model, self._traits, options)
        self.max_length = min(self._traits.max_length, self._sizes.most_tokens)  # of a prompt and its answer
        self._maker = PromptMaker(model, self._traits, options, self._text)
        self._towers = Towers(model, self._traits, self._sizes.max_batch_tokens)
        self._engine: Engine | None = None
        self._cache_tokens = 0
        self._running: dict[int, tuple[Prompt, list[int]]] = {}
        self._wave: list[Prompt] = []  # taken from the loader, and not yet in the engine

    def run(self, tasks: Iterable[Task], count: int, num_workers: int = 2) -> None:
        """Serves `count` tasks. A bad request gets its error as a result; a failure of the engine is raised.

        Workers take Python's lock from the thread that launches kernels, so more pay only where tasks decode files.
        """
        self._num_unseen = count
        with ExitStack() as stack:
            stack.enter_context(set_for_job(self._model, self._traits, self._sizes, self._text, self._options.compile))
            stack.callback(self._close_engine)
            ahead = _STEPS_AHEAD * self._sizes.max_batch_tokens
            self._loader = stack.enter_context(closing(Loader(tasks, self._prepare, ahead, MAX_RUNNING, num_workers)))
            while self._running or self._wave or not self._loader.is_done:
                self._gather()
                self._admit()
                if self._running and self._engine:
                    self._step(self._engine)

    def _prepare(self, number: int, request: Request) -> Prompt:
        prompt = self._maker.make(number, request)
        if prompt.length > self._sizes.most_tokens:
            raise ValueError(
                f"the prompt's {len(prompt.token_ids)} tokens and max_new_tokens={prompt.max_new_tokens} exceed the "
                f"{self._sizes.most_tokens} that the KV cache has room for"
            )
        self._towers.hold(prompt)
        return prompt

    def _gather(self) -> None:
        """Takes enough prompts to fill the next step."""
        places = MAX_RUNNING - len(self._running)
        if self._wave or places < min(_MIN_WAVE, self._num_unseen):
            return
        prefilling = dict(self._engine.prefilling) if self._engine else {}
        numbers = {prompt.number for prompt in prefilling}
        adapters = {prompt.adapter for prompt in prefilling} - {None}
        row_sets = {prompt.rows_key for prompt in prefilling} - {()}
        shares = not any(self._traits.layers.windows)

        def accepts(prompt: Prompt) -> bool:
            if prompt.adapter and prompt.adapter not in adapters and len(adapters) >= self._options.max_adapters:
                return False
            if prompt.rows_key and prompt.rows_key not in row_sets and len(row_sets) >= self._options.max_row_sets:
                return False
            # While one question brings a picture into the KV cache, others about it wait, and then find it there.
            return not (shares and prompt.features and prompt.features[0].leaders.get(prompt.media_prefix) in numbers)

        num_tokens = sum(prefilling.values())
        until = time.monotonic() + (_WAIT_IF_RUNNING if self._running else _WAIT_IF_IDLE)
        while num_tokens < self._sizes.max_batch_tokens and len(self._wave) < places:
            if (entry := self._loader.take(accepts, until, must=not self._running and not self._wave)) is None:
                return
            self._num_unseen -= 1
            if not isinstance(prompt := entry.outcome, Prompt):
                self._on_result(entry.number, Result(error=prompt))
                continue
            self._wave.append(prompt)
            num_tokens += len(prompt.token_ids)
            numbers.add(prompt.number)
            adapters |= {prompt.adapter} - {None}
            row_sets |= {prompt.rows_key} - {()}
            if prompt.features:
                prompt.features[0].leaders.setdefault(prompt.media_prefix, prompt.number)

    def _admit(self) -> None:
        if not self._wave or (engine := self._fitting_engine()) is None:
            return
        wave, self._wave = self._wave, []
        errors = self._towers.encode([prompt for prompt in wave if prompt.media])
        for prompt in wave:
            if prompt.number in errors:
                self._on_result(prompt.number, Result(error=errors[prompt.number]))
            else:
                engine.add(prompt)
                self._running[prompt.number] = prompt, []

    def _fitting_engine(self) -> Engine | None:
        """A job whose requests have grown gets a larger cache, once the running ones have ended. None until then."""
        ready = self._loader.lengths()
        lengths = [*ready, *(p.length for p in self._wave), *(p.length for p, _ in self._running.values())]
        wanted = self._sizes.cache_tokens(lengths, self._num_unseen - len(ready))
        if wanted < 2 * self._cache_tokens and all(prompt.length <= self._cache_tokens for prompt in self._wave):
            return self._engine
        if self._running:
            return None
        self._close_engine()
        sizes, traits = self._sizes, self._traits
        self._cache_tokens = max(wanted, min(self._cache_tokens * 3 // 2, sizes.most_tokens))
        weight = self._model.get_input_embeddings().weight
        pager = paging.Pager(traits.layers.cached, weight, sizes.page_size, self._cache_tokens, MAX_RUNNING)
        self._engine = Engine(self._model, traits, self._towers, pager, sizes.max_batch_tokens, self._text, self._seed)
        return self._engine

    def _step(self, engine: Engine) -> None:
        ended, count = [], 0
        for number, token in engine.step():
            prompt, tokens = self._running[number]
            tokens.append(token)
            count += 1
            if result := self._result(prompt, tokens):
                engine.remove(number)
                del self._running[number]
                ended.append((number, result))
        if count:
            self._on_tokens(count)
        for number, result in ended:
            self._on_result(number, result)

    def _result(self, prompt: Prompt, tokens: list[int]) -> Result | None:
        if tokens[-1] in self._eos or (prompt.stop and prompt.stop(tokens)):
            return Result(tokens, None, "stop", len(prompt.token_ids))
        return Result(tokens, None, "length", len(prompt.token_ids)) if len(tokens) == prompt.max_new_tokens else None

    def _close_engine(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.close()
