"""Lets requests into an engine, no more at once than the strictest of them allows."""

import threading
from collections import Counter


class Gate:
    def __init__(self) -> None:
        self._inside: Counter[int] = Counter()  # by their limits
        self._turn, self._changed = threading.Lock(), threading.Condition()

    def enter(self, count: int, limit: int) -> None:
        """Nobody passes one who waits, so a low limit is not starved."""
        with self._turn, self._changed:
            self._changed.wait_for(lambda: self._inside.total() + count <= min([limit, *self._inside]))
            self._inside[limit] += count

    def leave(self, count: int, limit: int) -> None:
        with self._changed:
            self._inside -= Counter({limit: count})
            self._changed.notify_all()
