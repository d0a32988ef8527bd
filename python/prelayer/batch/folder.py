"""The images under a folder as requests: one for each image, and for each page of a PDF or TIFF."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from prelayer._files import checked_status
from prelayer._text import describe, note
from prelayer.batch.source import MAX_REQUESTS, Entry, Source, question
from prelayer.engine.inputs.pages import IMAGE_SUFFIXES, PAGED_SUFFIXES, count_pages


class _Image(NamedTuple):
    name: str  # from the folder, with its page
    error: str | None = None


class Folder(Source):
    """It is listed once. Files for which `is_output` holds are not counted among the others."""

    unit = "image"

    def __init__(self, path: Path, prompt: str, is_output: Callable[[Path], bool]) -> None:
        self.path = self.folder = path
        self._prompt, self._is_output = prompt, is_output
        self._others: Counter[str] = Counter()
        self._images: list[_Image] = []
        for image in self._under("", frozenset()):
            self._images.append(image)
            if len(self._images) > MAX_REQUESTS:
                raise ValueError(f"--images {path} has more than the limit of {MAX_REQUESTS} images and pages")
        self.count = len(self._images)
        if self._others:
            kinds = ", ".join(f"{count} {suffix}" for suffix, count in self._others.most_common(5))
            note(f"Other files in {path} are left out: {self._others.total()} ({kinds})")
        if not self.count:
            raise ValueError(f"--images {path} holds no images")

    def entries(self) -> Iterator[Entry]:
        for number, (name, error) in enumerate(self._images, start=1):
            shown = os.fsencode(name).decode(errors="backslashreplace")
            # After "./", no name is taken for a URL or a home folder.
            yield Entry(number, {"id": shown, "messages": question([f"./{name}"], self._prompt)}, error)

    def _under(self, prefix: str, above: frozenset[str]) -> Iterator[_Image]:
        folder = self.path / prefix
        if (real := os.path.realpath(folder)) in above:  # a link that leads back up
            return
        try:
            with os.scandir(folder) as listing:
                files = sorted((file.name, file.is_dir()) for file in listing)
        except OSError as error:
            if not prefix:
                raise OSError(error.errno, error.strerror, f"--images {self.path}") from None
            yield _Image(prefix, describe(error))
            return
        for name, is_folder in files:
            suffix = os.path.splitext(name)[1].lower()
            if is_folder:
                yield from self._under(f"{prefix}{name}/", above | {real})
            elif suffix not in IMAGE_SUFFIXES | PAGED_SUFFIXES or name.startswith("._"):  # macOS's attributes
                if not self._is_output(Path(real, name)):
                    self._others[suffix or "without a suffix"] += 1
            elif suffix in PAGED_SUFFIXES:
                yield from self._pages(prefix + name)
            else:
                yield _Image(prefix + name)

    def _pages(self, name: str) -> Iterator[_Image]:
        try:
            checked_status(self.path / name)
            if not (count := count_pages(self.path / name)):
                raise ValueError("it has no pages")
        except Exception as error:  # decoders raise all kinds
            yield _Image(name, f"{name!r} cannot be read: {describe(error)}")
        else:
            yield from (_Image(f"{name}#page={page}") for page in range(1, count + 1))
