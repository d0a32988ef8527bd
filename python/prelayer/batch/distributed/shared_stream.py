"""One endless stream of an `LLM`, which any thread adds to. So the engine does not drain between batches."""

import itertools
import queue
import threading
from collections.abc import Iterator, Mapping
from typing import TypeVar

from prelayer._text import describe
from prelayer.engine import LLM, Answer
from prelayer.engine.request.schema import Request

_K = TypeVar("_K")
_Inbox = queue.SimpleQueue[Answer | None]  # None if the engine has failed


class SharedStream:
    def __init__(self, llm: LLM) -> None:
        self._requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self._inboxes: dict[int, _Inbox] = {}  # by the index of the answer
        self._indices, self._lock = itertools.count(), threading.Lock()
        self._failure: BaseException | None = None
        threading.Thread(target=self._run, args=(llm,), name="prelayer-engine", daemon=True).start()

    def answer(self, requests: Mapping[_K, Request]) -> Iterator[dict[_K, Answer]]:
        """Those that have finished since the last ones. Raises RuntimeError if the engine fails."""
        inbox, keys = _Inbox(), {}
        with self._lock:
            if self._failure:
                inbox.put(None)
            for key, request in requests.items():
                keys[index := next(self._indices)] = key
                self._inboxes[index] = inbox
                self._requests.put(request)
        while keys:
            arrived = [inbox.get(), *(inbox.get() for _ in range(inbox.qsize()))]
            if answers := {keys.pop(answer.index): answer for answer in arrived if answer}:
                yield answers
            if self._failure and None in arrived:
                raise RuntimeError(describe(self._failure) or type(self._failure).__name__) from self._failure

    def _run(self, llm: LLM) -> None:
        try:
            for answer in llm.stream(self._requests.get() for _ in itertools.count()):
                self._inboxes.pop(answer.index).put(answer)
        except BaseException as error:  # no one request's fault
            with self._lock:
                self._failure = error
                for inbox in self._inboxes.values():
                    inbox.put(None)
