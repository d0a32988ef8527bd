"""Steps the running requests: the scheduler picks their tokens, and the runner computes them.

A step is queued before the tokens of the one before it are read, so the host's work hides behind the GPU's.
"""

import dataclasses
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prelayer._checks import INT32_MAX
from prelayer.integrations.transformers.generation.batch import in_step_order
from prelayer.integrations.transformers.generation.pager import Chunk, Pager
from prelayer.integrations.transformers.generation.probe import Traits
from prelayer.integrations.transformers.generation.prompts import Prompt
from prelayer.integrations.transformers.generation.runner import MAX_RUNNING, Runner
from prelayer.integrations.transformers.generation.sampling import Draw, sample_, uniform
from prelayer.integrations.transformers.generation.towers import Towers
from prelayer.positions.layout import Layout

_MAX_MARKERS = 4096  # one that is forgotten costs only its cached blocks


@dataclasses.dataclass
class _Running:
    prompt: Prompt
    slot: int
    has_rows: bool = False
    num_tokens: int = 0  # that it has been given
    last_token: int = 0


class _Step(NamedTuple):
    rows: dict[int, tuple[int, Chunk]]  # of the requests that get a token
    tokens: Tensor
    copied: torch.cuda.Event | None


class Engine:
    """`prefilling` has the prompts that have yet to be queued to their end, and how many tokens each has left."""

    def __init__(
        self, model: Any, traits: Traits, towers: Towers, pager: Pager, max_batch_tokens: int, text: Layout, seed: int
    ) -> None:
        self._pager, self._towers, self._max_batch_tokens, self._seed = pager, towers, max_batch_tokens, seed
        self._runner = Runner(model, traits, pager, max_batch_tokens, text)
        self._free_slots = list(reversed(range(MAX_RUNNING)))
        self._running: dict[int, _Running] = {}
        self._queued: _Step | None = None
        self._markers: OrderedDict[bytes, int] = OrderedDict()
        self._new_markers = itertools.count(len(model.get_input_embeddings().weight))
        self.prefilling: dict[Prompt, int] = {}

    def add(self, prompt: Prompt) -> None:
        """Its features have their rows. At most MAX_RUNNING requests may be between `add` and `remove`."""
        ids = list(prompt.token_ids)
        for span in prompt.spans:
            marker = self._marker(span.key)
            for offset, count in span.runs:
                ids[offset : offset + count] = [marker] * count
        self._running[prompt.number] = running = _Running(prompt, self._free_slots.pop())
        self._runner.set_layout(running.slot, prompt.layout)
        self._pager.add(prompt.number, ids)
        self.prefilling[prompt] = len(ids)

    def remove(self, number: int) -> None:
        running = self._running.pop(number)
        self._pager.end(number)
        self._drop_rows(running)
        self._free_slots.append(running.slot)

    def step(self) -> Iterator[tuple[int, int]]:
        """Queues a step, and yields the requests and tokens of the one before."""
        chunks = in_step_order(self._pager.schedule(self._max_batch_tokens))
        try:
            done, self._queued = self._queued, self._queue(chunks) if chunks else None
        except Exception as error:  # whatever a model raises here, the fault is no one request's
            raise RuntimeError(f"a step failed with {type(error).__name__}: {error}") from error
        if done is None:
            return
        if done.copied is not None:
            done.copied.synchronize()
        tokens = done.tokens.tolist()
        for number, (row, chunk) in done.rows.items():
            if (running := self._running.get(number)) and self._pager.record(chunk, tokens[row]):
                running.num_tokens, running.last_token = running.num_tokens + 1, tokens[row]
                yield number, tokens[row]

    def close(self) -> None:
        self._runner.check()

    def _queue(self, chunks: list[Chunk]) -> _Step:
        unread = self._queued.rows if self._queued else {}
        ids, slots, rows, draws, ending = [], [], {}, [], []
        for row, chunk in enumerate(chunks):
            running = self._running[chunk.number]
            prompt, index = running.prompt, running.num_tokens
            slots.append(running.slot)
            if chunk.token_ids:
                ids += chunk.token_ids
                if not running.has_rows and prompt.spans and chunk.past < len(prompt.token_ids):
                    self._give_rows(running)
            elif chunk.number in unread:
                ids.append(-1 - unread[chunk.number][0])
                index += 1
            else:
                ids.append(running.last_token)
            if chunk.yields_token:
                rows[chunk.number] = row, chunk
                if prompt.sampling:
                    draws.append(Draw(row, prompt.sampling, uniform(self._seed, chunk.number, index)))
                if index + 1 == prompt.max_new_tokens:
                    ending.append(chunk.number)

        sample_(self._runner.tokens, self._runner.run(chunks, ids, slots), draws)
        self._pager.advance(chunks)
        for chunk in (chunk for chunk in chunks if chunk.token_ids):
            running = self._running[chunk.number]
            if chunk.yields_token:
                self._drop_rows(running)
            else:
                self.prefilling[running.prompt] = max(len(running.prompt.token_ids) - chunk.past - chunk.length, 1)
        for number in ending:  # or the next step would compute a token too many
            self._pager.end(number)

        tokens = self._runner.tokens[: len(chunks)]
        if tokens.is_cpu:
            return _Step(rows, tokens.clone(), None)
        return _Step(rows, tokens.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event())

    def _give_rows(self, running: _Running) -> None:
        prompt = running.prompt
        if prompt.media and not prompt.features:  # it was preempted
            self._towers.hold(prompt)
            if errors := self._towers.encode([prompt]):
                raise RuntimeError(errors[prompt.number])
        features = iter(prompt.features)
        rows: list[tuple[int, Tensor]] = []
        for span in prompt.spans:
            source = span.source if isinstance(span.source, Tensor) else next(features).rows
            rows += zip([run[0] for run in span.runs], source.split([run[1] for run in span.runs]), strict=True)
        self._runner.set_rows(running.slot, rows)
        running.has_rows = True

    def _drop_rows(self, running: _Running) -> None:
        if running.has_rows:
            self._runner.set_rows(running.slot, [])
        running.has_rows, running.prompt.features = False, []
        self.prefilling.pop(running.prompt, None)

    def _marker(self, key: bytes) -> int:
        """The prefix cache hashes ids alone. So a span's tokens get an id past the vocabulary, and of their own."""
        marker = self._markers.pop(key, None) or next(self._new_markers)
        if marker > INT32_MAX:
            raise RuntimeError("the engine's 32-bit token ids are used up: cut the job in two")
        self._markers[key] = marker
        if len(self._markers) > _MAX_MARKERS:
            self._markers.popitem(last=False)
        return marker
