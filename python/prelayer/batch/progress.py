"""What a job says on stderr: its errors in groups, its progress, and a last line of counts."""

import contextlib
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator

from tqdm import tqdm

from prelayer._text import note
from prelayer.batch.timer import every
from prelayer.engine import Answer

LOG_SECONDS = 30.0

_MAX_KINDS, _MAX_EXAMPLES = 20, 3
_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|(?<!\S)\S*[/0-9]\S*""")  # values, paths and numbers


class Errors:
    """Prints a few different errors of each kind, and counts the rest."""

    def __init__(self) -> None:
        self._shown: dict[str, dict[str, str]] = {}  # for each kind, where each message was
        self._unshown: Counter[str] = Counter()

    def add(self, where: str, message: str) -> None:
        kind = _PARTICULARS.sub("", message)
        if kind not in self._shown and len(self._shown) >= _MAX_KINDS:
            self._unshown["in other ways"] += 1
        elif message in (shown := self._shown.setdefault(kind, {})) or len(shown) >= _MAX_EXAMPLES:
            self._unshown[f"like {shown.get(message) or next(iter(shown.values()))}"] += 1
        else:
            shown[message] = where
            note(f"prelayer: error: {where}: {message}")

    def sum_up(self) -> None:
        for how, count in self._unshown.items():
            note(f"prelayer: error: {count} more failed {how}")
        self._unshown.clear()


class Progress:
    def __init__(self, count: int) -> None:
        self._count, self.errors = count, Errors()
        self.num_checked = self.num_earlier = self.num_failed = self.num_cut = 0
        self._num_answered = self._num_prompt_tokens = self._num_new_tokens = 0
        self._start: float | None = None
        self._bar = tqdm(disable=True)

    @property
    def num_left(self) -> int:
        return self._count - self.num_earlier - self._num_answered - self.num_failed

    def logging(self) -> contextlib.AbstractContextManager[None]:
        """A log has no bar."""
        return contextlib.nullcontext() if sys.stderr.isatty() else every(LOG_SECONDS, self._log)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        self._start = time.perf_counter()
        with tqdm(total=self.num_left, unit="request", disable=None, leave=False, miniters=0) as self._bar:
            yield

    def add_tokens(self, count: int) -> None:
        self._num_new_tokens += count
        self._bar.set_postfix_str(f"{self._num_new_tokens} new tokens", refresh=False)
        self._bar.update(0)

    def add(self, answer: Answer) -> None:
        self._num_answered += answer.error is None
        self.num_failed += answer.error is not None
        self.num_cut += answer.error is None and any(choice.finish_reason == "length" for choice in answer.choices)
        self._num_prompt_tokens += answer.prompt_tokens
        self._bar.update()

    def summary(self) -> str:
        counts = [f"{self._num_answered} answered", f"{self.num_failed} failed"]
        counts += [f"{n} {what}" for n, what in ((self.num_earlier, "answered before"), (self.num_left, "left")) if n]
        parts = [", ".join(counts)] + [f"{self.num_cut} cut at their length limit"] * bool(self.num_cut)
        if self._start is not None:
            seconds, new = time.perf_counter() - self._start, self._num_new_tokens
            tokens = f"{self._num_prompt_tokens} prompt tokens and {new} new"
            parts.append(f"{tokens} in {seconds:.1f} s, {new / seconds:.1f} new tokens/s")
        return "; ".join(parts)

    def _log(self) -> None:
        is_checking = self.num_checked < self._count
        with contextlib.suppress(OSError):
            note(f"Checked {self.num_checked} of {self._count}" if is_checking else f"So far: {self.summary()}")
