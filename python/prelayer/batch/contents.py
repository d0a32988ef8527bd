"""Tells whether the local files that a request names have changed, and reads them only when it must."""

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from prelayer.adapters.folders import find_adapter
from prelayer.batch.keys import digest_of
from prelayer.engine.inputs.sources import adapter_location, is_inline, is_remote, local_path, path_of, split_page
from prelayer.engine.request.schema import Request

_EAGER_BYTES = 2**26


def stamp_of(paths: Iterable[Path]) -> str:
    return digest_of([*map(_status, paths)])


def content_of(paths: Iterable[Path]) -> str:
    """Raises OSError."""
    return digest_of([_hashed(path, _status(path)) for path in paths], 8)


class Files(NamedTuple):
    """Those of a request, as they were when it was read."""

    paths: tuple[Path, ...] | None  # None if they cannot be told
    stamp: str = ""

    def content(self) -> str:
        """Empty if a file is missing or has changed since."""
        try:
            content = content_of(self.paths) if self.paths is not None else ""
        except OSError:
            return ""
        return content if stamp_of(self.paths or ()) == self.stamp else ""

    def read_ahead(self) -> None:
        """Spares the thread that runs the model. Large files wait for their answer, since they may be refused."""
        if sum(status[0] for status in map(_status, self.paths or ()) if status) <= _EAGER_BYTES:
            self.content()


class FileFinder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._adapters: dict[str, Files] = {}

    def of(self, request: Request) -> Files:
        urls = [part.value for part in request.media if isinstance(part.value, str)]
        paths = [self._media(url) for url in urls if not (is_remote(url) or is_inline(url))]
        if isinstance(request.prompt_embeds, str):
            paths.append(local_path(self._folder, request.prompt_embeds))
        if request.adapter:
            if request.adapter not in self._adapters:
                self._adapters[request.adapter] = self._adapter(request.adapter)
            first = self._adapters[request.adapter]
            if first.paths is None or stamp_of(first.paths) != first.stamp:  # the engine may hold either version
                return Files(None)
            paths += first.paths
        return Files(tuple(paths), stamp_of(paths))

    def _media(self, url: str) -> Path:
        with contextlib.suppress(ValueError):  # the engine reports it
            return path_of(split_page(url, self._folder)[0], self._folder)
        return local_path(self._folder, url)

    def _adapter(self, name: str) -> Files:
        try:
            found = find_adapter(adapter_location(self._folder, name))
            paths = found.config, found.weights()
        except (ImportError, OSError, ValueError):  # the engine reports it
            return Files(None)
        return Files(paths, stamp_of(paths))


def _status(path: Path) -> tuple[int, ...]:
    """A copy that keeps a file's mtime still changes its ctime."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@functools.lru_cache(4096)
def _hashed(path: Path, status: tuple[int, ...]) -> str:
    if not status or not path.is_file():
        raise OSError(f"{path} is not a file")
    digest = blake3()
    with path.open("rb") as file:
        while part := file.read(2**20):
            digest.update(part)
    return digest.hexdigest()
