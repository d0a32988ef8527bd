"""Prepares prompts in worker threads, a few steps ahead of the engine and no further."""

import dataclasses
import threading
import time
from collections.abc import Callable, Iterable

import torch

from prelayer._text import describe
from prelayer.integrations.transformers.generation.prompts import Prompt
from prelayer.integrations.transformers.generation.requests import Request

_PATIENCE_AT_EXIT = 2.0

Task = tuple[int, Callable[[], Request]]  # a request's number, and what reads it


@dataclasses.dataclass(eq=False)
class Entry:
    number: int
    outcome: Prompt | str | None = None  # a string is an error


class Loader:
    """Workers pause while `max_tokens` tokens or `max_prompts` prompts wait to be taken."""

    def __init__(
        self,
        tasks: Iterable[Task],
        prepare: Callable[[int, Request], Prompt],
        max_tokens: int,
        max_prompts: int,
        num_workers: int,
    ) -> None:
        self._tasks, self._prepare = iter(tasks), prepare
        self._max_tokens, self._max_prompts = max_tokens, max_prompts
        self._entries: list[Entry] = []
        self._num_tokens = 0
        self._is_exhausted = False
        self._crash: BaseException | None = None
        self._changed = threading.Condition()
        # Daemons, so that one which waits for a server cannot keep an interrupted program alive.
        self._workers = [
            threading.Thread(target=self._work, name="prelayer-loader", daemon=True) for _ in range(num_workers)
        ]
        for worker in self._workers:
            worker.start()

    @property
    def is_done(self) -> bool:
        with self._changed:
            return self._is_exhausted and not self._entries and self._crash is None

    def lengths(self) -> list[int]:
        """Of the prompts that are ready."""
        with self._changed:
            return [entry.outcome.length for entry in self._entries if isinstance(entry.outcome, Prompt)]

    def take(self, accepts: Callable[[Prompt], bool], until: float, must: bool) -> Entry | None:
        """The first error or accepted prompt. One that is being prepared keeps its turn until the time `until`.

        Waiting a little keeps batches full, and alike from run to run. With `must`, it waits for as long as it takes.
        """
        with self._changed:
            while True:
                if self._crash is not None:
                    raise self._crash
                left = until - time.monotonic()
                for entry in self._entries:
                    if entry.outcome is None:
                        if left > 0:
                            break
                    elif isinstance(entry.outcome, str) or accepts(entry.outcome):
                        self._entries.remove(entry)
                        self._num_tokens -= _size(entry)
                        self._changed.notify_all()
                        return entry
                is_busy = any(entry.outcome is None for entry in self._entries)
                if not (is_busy or (not self._is_exhausted and self._has_room())) or not (must or left > 0):
                    return None
                self._changed.wait(left if left > 0 else None)

    def close(self) -> None:
        with self._changed:
            self._is_exhausted = True
            self._changed.notify_all()
        deadline = time.monotonic() + _PATIENCE_AT_EXIT
        for worker in self._workers:
            worker.join(max(deadline - time.monotonic(), 0))

    def _has_room(self) -> bool:
        return self._num_tokens < self._max_tokens and len(self._entries) < self._max_prompts

    @torch.no_grad()
    def _work(self) -> None:
        try:
            while started := self._start():
                self._finish(*started)
                del started
        except BaseException as error:  # not one request's fault
            with self._changed:
                self._crash, self._is_exhausted = error, True
                self._changed.notify_all()

    def _start(self) -> tuple[Entry, Callable[[], Request]] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_exhausted or self._has_room())
            task = None if self._is_exhausted else next(self._tasks, None)
            self._is_exhausted = task is None
            self._changed.notify_all()
            if task is None:
                return None
            self._entries.append(Entry(task[0]))
            return self._entries[-1], task[1]

    def _finish(self, entry: Entry, read: Callable[[], Request]) -> None:
        outcome: Prompt | str
        try:
            outcome = self._prepare(entry.number, read())
        except Exception as error:  # files, decoders and chat templates raise all kinds, and each is this request's
            outcome = describe(error) or type(error).__name__
        with self._changed:
            entry.outcome = outcome
            self._num_tokens += _size(entry)
            self._changed.notify_all()


def _size(entry: Entry) -> int:
    return len(entry.outcome.token_ids) if isinstance(entry.outcome, Prompt) else 0
