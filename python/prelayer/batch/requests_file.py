"""The lines of a requests file."""

import contextlib
import io
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from prelayer._files import check_size, parse_object
from prelayer.batch.source import MAX_REQUESTS, Entry, Source, version_of

MAX_BYTES, MAX_LINE_LENGTH = 2**30, 2**27

_STREAM_FOLDERS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*(?:"([^"\\]{0,1000})")?')


class Line(NamedTuple):
    number: int  # in the file, from 1
    text: str  # cut after MAX_LINE_LENGTH + 1 characters. Bytes that are no text are lone surrogates

    def fields(self) -> dict[str, object]:
        if len(self.text) > MAX_LINE_LENGTH:
            raise ValueError(f"the request is over the limit of {MAX_LINE_LENGTH} characters")
        try:
            self.text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"column {error.start + 1} is not valid text; save the file as UTF-8") from None
        return parse_object(self.text, "the request")


class RequestsFile(Source):
    """Raises only if the file as a whole is unusable. Iterating skips blank lines."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_stream = is_stream = not path.is_file() or path.absolute().parent in _STREAM_FOLDERS
        self.folder = Path() if is_stream else path.parent
        with contextlib.ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if is_stream:
                file = self._copy(file, stack.enter_context(tempfile.TemporaryFile()))
            check_size(file.seek(0, io.SEEK_END), MAX_BYTES, path)
            file.seek(0)
            self._version = version_of(file)
            self._text = io.TextIOWrapper(file, json.detect_encoding(file.read(4)), "surrogateescape")
            self.count = sum(1 for _ in self)
            self._check_is_requests()
            self._files = stack.pop_all()

    def __exit__(self, *_: object) -> None:
        self._files.close()

    @property
    def location(self) -> str:
        return f"a pipe in {Path.cwd()}" if self._is_stream else super().location

    def entries(self) -> Iterator[Entry]:
        for line in self:
            try:
                entry = Entry(line.number, line.fields(), text=line.text)
            except ValueError as error:  # a script looks its failures up by their custom_id
                found = _CUSTOM_ID.search(line.text)
                entry = Entry(line.number, {"custom_id": found[1]} if found else {}, str(error))
            yield entry

    def __iter__(self) -> Iterator[Line]:
        self._text.seek(0)
        try:
            for number, text in enumerate(iter(self._read_part, ""), start=1):
                rest = text
                while rest and not rest.endswith("\n"):
                    rest = self._read_part()
                if number > MAX_REQUESTS:
                    raise ValueError(f"{self.path} has more than the limit of {MAX_REQUESTS} lines")
                if text.lstrip("\ufeff").strip():  # files joined end to end have a mark at each seam
                    self._check_unchanged()
                    yield Line(number, text.lstrip("\ufeff").rstrip("\n"))
            self._check_unchanged()
        except UnicodeDecodeError as error:
            raise ValueError(f"{self.path} is not valid {error.encoding} text; save it as UTF-8") from None

    def _check_unchanged(self) -> None:
        if version_of(self._text) != self._version:
            raise OSError(f"{self.path} changed while the job was reading it")

    def _read_part(self) -> str:
        return self._text.readline(MAX_LINE_LENGTH + 1)

    def _copy(self, stream: IO[bytes], file: IO[bytes]) -> IO[bytes]:
        while part := stream.read(2**20):
            check_size(file.tell() + file.write(part), MAX_BYTES, self.path)
        return file

    def _check_is_requests(self) -> None:
        if not self.count:
            raise ValueError(f"{self.path} holds no requests")
        if self.count > 1 and not _is_json(next(iter(self)).text):
            self._text.seek(0)
            if _is_json(self._text.read(MAX_LINE_LENGTH)):
                raise ValueError(
                    f"{self.path} is one JSON value over several lines; write each request as an object on one line"
                )


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (RecursionError, ValueError):
        return False
    return True
