"""Prints answers in the requests' order."""

import json
import os
import select
import sys

from prelayer._text import note
from prelayer.batch.answers import Origin, for_person, record_of
from prelayer.engine import Answer

_PATIENCE = 3.0  # seconds


class Printer:
    """Holds an answer back until those before it are printed."""

    def __init__(self, model: str, as_json: bool) -> None:
        self._model, self._as_json = model, as_json
        self._held: dict[int, str] = {}
        self._next = 1

    def write(self, origin: Origin, answer: Answer) -> None:
        if self._as_json or origin.endpoint:
            record = record_of(origin, answer, self._model)
            record.pop("key", None)
            self._held[origin.ordinal] = json.dumps(record)
        else:
            self._held[origin.ordinal] = for_person(origin, answer)
        while self._next in self._held:
            print(self._held.pop(self._next), flush=True)
            self._next += 1

    def close(self, is_cut_short: bool) -> None:
        """After an interrupt, prints the finished answers that wait behind unfinished ones."""
        waiting = sorted(self._held, reverse=True)
        while not (is_cut_short and _is_stalled()):
            if not waiting:
                return
            print(self._held.pop(waiting.pop()), flush=True)
        note(f"Nothing reads stdout, so at least {len(self._held)} finished answers are not printed.")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would wait for it at exit


def _is_stalled() -> bool:
    """As under a pager that is paused."""
    try:
        return not select.select([], [sys.stdout], [], _PATIENCE)[1]
    except (OSError, ValueError):  # it is no file
        return False
