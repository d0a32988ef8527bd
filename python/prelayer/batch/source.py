"""What a job reads its requests from: a file of lines, a folder of images or a table."""

import abc
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

MAX_REQUESTS = 2**20


class Entry(NamedTuple):
    number: int  # of its line or row, from 1
    fields: Mapping[str, object]
    error: str | None = None  # why it could not be read
    columns: Mapping[str, object] = {}  # those of a table that pass through
    text: str = ""  # of a line


class Source(contextlib.AbstractContextManager["Source"]):
    """It is read once to check and once to serve, and never held whole."""

    path: Path
    folder: Path  # which its requests' paths start from
    count: int
    unit = "line"

    @abc.abstractmethod
    def entries(self) -> Iterator[Entry]:
        """Raises only if the source as a whole is unusable."""

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.path))

    @property
    def location(self) -> str:
        """The same in each run of one job."""
        return os.path.realpath(self.path)

    def __exit__(self, *_: object) -> None:
        pass


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def question(images: Sequence[object], prompt: object) -> list[dict[str, object]]:
    """The images come first, so that questions about the same ones share a prefix."""
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": prompt}]
    return [{"role": "user", "content": parts}]


def version_of(file: IO[bytes] | IO[str]) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
