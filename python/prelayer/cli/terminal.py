"""Text on its way to or from a person."""

import argparse
import contextlib
import io
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from prelayer._checks import INT32_MAX, show
from prelayer._text import printable, shortened

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# How a progress bar begins a write: back to the start of its line, or only up to it.
_REDRAW = re.compile(r"\r|(\x1b\[A)+\Z|")


class _Guarded:
    """A stream through which no control character passes."""

    def __init__(self, stream: TextIO, has_progress: bool) -> None:
        self._stream, self._has_progress = stream, has_progress

    def write(self, text: str) -> int:
        safe = printable(text)
        if self._has_progress and (redraw := _REDRAW.match(text)):
            safe = redraw.group() + printable(_COLOUR.sub("", text[redraw.end() :]))
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        self._stream.write(safe.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def guarded_output() -> Iterator[None]:
    """Covers argparse, warnings and other libraries' logs too, which all quote what they were given."""
    stdout: Any = _Guarded(sys.stdout or io.StringIO(), has_progress=False)  # None if it was closed
    stderr: Any = _Guarded(sys.stderr or io.StringIO(), has_progress=True)
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        yield


def note(text: str) -> None:
    print(printable(shortened(text, 2000)), file=sys.stderr, flush=True)


def positive(text: str) -> int:
    if not text.isdecimal() or len(text) > 20 or not 1 <= int(text) <= INT32_MAX:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, at most {INT32_MAX}, got {show(text)}")
    return int(text)
