"""A file of answers on disk: one job appends to it, and neither a kill nor a power cut loses more than seconds."""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from prelayer._text import note
from prelayer.batch.timer import every

SYNC_SECONDS = 1.0
ADVICE = "give another --output, or remove the file to start again"


def lines_with_offsets(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    offset = file.seek(0)
    for line in file:
        yield offset, line
        offset += len(line)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` once it is whole and on disk. It stays open."""
    new = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    file = new.open("a+b")
    try:
        yield file
        file.flush()
        os.fsync(file)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, new)
        os.replace(new, path)
    except BaseException:
        new.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            file.close()
        raise
    _sync_folder(path.parent)


class AnswerFile:
    """`named` is what the user gave as `--output`, if not `path`. `is_intact` holds while `path` has all answers."""

    has_batch_form = True

    def __init__(self, path: Path, named: Path | None = None) -> None:
        self.path, self.name, self._real_path = path, f"--output {named or path}", Path(os.path.realpath(path))
        self.stale_path = path.with_name(f"{(named or path).name}.stale.jsonl")
        if self._real_path.exists() and not self._real_path.is_file():
            raise ValueError(f"{self.name} is not a regular file; leave the flag out to write to stdout")
        self.is_intact, self._is_settled, self._is_synced = True, True, True
        self._failure: OSError | None = None
        with contextlib.ExitStack() as stack:
            self._file: IO[bytes] = stack.enter_context(path.open("a+b"))
            if not _lock(self._file) or not self._is_in_place():
                raise ValueError(f"{self.name} is being written by another job")
            self._size = self._file.seek(0, os.SEEK_END)
            _sync_folder(self._real_path.parent)
            self._stack = stack.pop_all()
        self._stack.enter_context(every(SYNC_SECONDS, self._sync))

    def stored(self) -> IO[bytes]:
        """The lines of earlier runs."""
        self._file.seek(0)
        return self._file

    def holds(self, stored: IO[bytes]) -> bool:
        return stored is self._file

    def set_aside(self, lines: Iterable[bytes]) -> None:
        with self.stale_path.open("a+b") as file:
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":  # a kill tore it
                file.write(b"\n")
            file.writelines(lines)
            file.flush()
            os.fsync(file)
        _sync_folder(self.stale_path.parent)

    def rewrite(self, lines: Iterable[bytes]) -> None:
        with self._naming(), replacing(self._real_path) as file:
            _lock(file)
            file.writelines(lines)
            if not self._is_in_place():
                raise ValueError(f"{self.name} was replaced or removed while the job was reading it")
        self._file.close()
        self._file, self._size = self._stack.enter_context(file), file.tell()

    def append(self, line: bytes) -> None:
        self._is_settled = False
        with self._naming():
            self._size += self._file.write(line)
            self._file.flush()
        self._is_synced = False

    def finish(self) -> None:
        """Every request has its answer or its error."""
        self._sync_and_check()
        self._is_settled = True

    def close(self) -> None:
        """A job that stops has reported why."""
        with contextlib.suppress(OSError), self._stack:
            if not self._is_settled:
                self._sync()
                if not self._is_in_place():
                    self._rescue()

    def _sync(self) -> None:
        if not self._is_synced:
            self._is_synced = True
            try:
                os.fsync(self._file.fileno())
            except OSError as error:
                self._failure = error

    def _sync_and_check(self) -> None:
        self._is_synced = False
        self._sync()
        self.check()

    def check(self) -> None:
        """Raises OSError unless all that was appended is at `path`."""
        if self._failure:
            with self._naming():
                raise self._failure
        if not self._is_in_place():
            self.is_intact = self._is_settled = False
            raise OSError(f"{self.path} was replaced or removed while the job was writing it")
        if os.fstat(self._file.fileno()).st_size != self._size:
            self.is_intact = False
            raise OSError(f"another program changed {self.path}; the same command answers whatever it now lacks")

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(self._real_path.stat(), os.fstat(self._file.fileno()))
        except FileNotFoundError:
            return False

    def _rescue(self) -> None:
        """The open file has every answer still, though it may have no name."""
        self.is_intact, name = False, f"{self.path.name}.rescued-{secrets.token_hex(4)}.jsonl"
        folder = self.path.parent if self.path.parent.is_dir() else Path()
        self._file.seek(0)
        with replacing(folder / name) as file:
            shutil.copyfileobj(self._file, file)
        file.close()
        note(f"The finished answers are in {folder / name}. Rename it to {self.path} to go on from them.")

    @contextlib.contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.name) from None


def _lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _sync_folder(folder: Path) -> None:
    """A file's name is on disk only once its folder is. Some file systems do not offer this."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
        os.fsync(handle)
