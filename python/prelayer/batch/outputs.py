"""Where answers go: to stdout in the requests' order, or to a file from which the job can be resumed."""

import contextlib
import fcntl
import json
import os
import re
import select
import shutil
import sys
import tempfile
from collections.abc import Container, Iterator
from pathlib import Path
from typing import IO

from prelayer._text import note
from prelayer.batch.answers import BATCH_ID, Origin, for_person, record_of
from prelayer.engine import Answer

_PATIENCE = 3.0  # seconds
_STARTS = (b'{"key": "', f'{{"id": "{BATCH_ID}'.encode())
_KEY = re.compile(b'(?:%s)([0-9]+-[0-9a-f]{16})"' % b"|".join(map(re.escape, _STARTS)))


class Printer:
    """Holds an answer back until those before it are printed."""

    def __init__(self, model: str, as_json: bool) -> None:
        self._model, self._as_json = model, as_json
        self._held: dict[int, str] = {}
        self._next = 1
        self.done: set[str] = set()  # nothing is, from an earlier run

    def write(self, origin: Origin, answer: Answer) -> None:
        if self._as_json or origin.endpoint:
            self._held[origin.ordinal] = json.dumps(record_of(origin, answer, self._model, False))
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


class AnswerFile:
    """`done` has the keys that the file answers already. Its errors and a torn last line go, to be tried again.

    A file with any other line is refused, and left as it is.
    """

    def __init__(self, path: Path, model: str, keys: Container[str], requests_name: str) -> None:
        self._own_errors = json.dumps(f"{requests_name}, line ")[:-1].encode()
        self._name, self._path, self._model = f"--output {path}", Path(os.path.realpath(path)), model
        if self._path.exists() and not self._path.is_file():
            raise ValueError(f"{self._name} is not a regular file; leave the flag out to write to stdout")
        self._file = self._locked(path.open("a+b"))
        try:
            lines = list(self._survey(keys))
            self.done = {key for key in lines if key}
            if not all(lines):
                self._keep_only(lines)
        except BaseException:
            self._file.close()
            raise

    def write(self, origin: Origin, answer: Answer) -> None:
        try:
            self._file.write(json.dumps(record_of(origin, answer, self._model, True)).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._name) from None

    def close(self, is_cut_short: bool) -> None:
        with contextlib.suppress(OSError) if is_cut_short else contextlib.nullcontext():  # reported already
            self._file.close()

    def _locked(self, file: IO[bytes]) -> IO[bytes]:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise ValueError(f"{self._name} is being written by another job") from None
        return file

    def _survey(self, keys: Container[str]) -> Iterator[str | None]:
        """For each line, the key that it answers, or None if it is to go."""
        self._file.seek(0)
        advice = "give another --output, or remove the file to start again"
        for number, line in enumerate(self._file, start=1):
            found = _KEY.match(line)
            if (not line.endswith(b"\n") and (found or _begins_a_key(line))) or (not line.strip() and number > 1):
                yield None
            elif not found or not isinstance(record := _parsed(line), dict):
                raise ValueError(f"{self._name} is not a file of answers, going by its line {number}: {advice}")
            elif record.get("error") is not None and (self._own_errors in line or found[1].decode() in keys):
                yield None
            elif (key := found[1].decode()) in keys:
                yield key
            else:
                raise ValueError(
                    f"{self._name}, line {number}, answers another request than line {key.partition('-')[0]} now has, "
                    f"or comes from another --model, --dtype, --max-new-tokens, --ignore-eos or --seed: {advice}"
                )

    def _keep_only(self, lines: list[str | None]) -> None:
        """Through a new file, so that a kill in between loses nothing."""
        handle, name = tempfile.mkstemp(dir=self._path.parent, prefix=f".{self._path.name}.")
        kept = self._locked(os.fdopen(handle, "wb"))
        try:
            self._file.seek(0)
            kept.writelines(line for line, key in zip(self._file, lines, strict=True) if key)
            kept.flush()
            os.fsync(kept)
            shutil.copymode(self._path, name)
            os.replace(name, self._path)
        except BaseException:
            Path(name).unlink(missing_ok=True)
            kept.close()
            raise
        self._file.close()
        self._file = kept


def _is_stalled() -> bool:
    """As under a pager that is paused."""
    try:
        return not select.select([], [sys.stdout], [], _PATIENCE)[1]
    except (OSError, ValueError):  # it is no file
        return False


def _begins_a_key(line: bytes) -> bool:
    return any(
        start.startswith(line) or re.fullmatch(re.escape(start) + rb"[0-9]+(-[0-9a-f]{0,16})?", line)
        for start in _STARTS
    )


def _parsed(line: bytes) -> object:
    try:
        return json.loads(line)
    except (RecursionError, ValueError):
        return None
