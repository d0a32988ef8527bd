"""Reads a request's media, and runs the model's processor on them. All but `check` runs in a worker process."""

import functools
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from PIL import Image
from transformers import ProcessorMixin

from prelayer._files import check_size
from prelayer._text import shortened
from prelayer.engine.inputs import limits
from prelayer.engine.inputs.chat import ChatTemplate, NamedError
from prelayer.engine.inputs.frames import FrameChooser, Sample
from prelayer.engine.inputs.images import as_shown
from prelayer.engine.inputs.media import Media, MediaReader
from prelayer.engine.inputs.pages import read_pages
from prelayer.engine.inputs.processor_options import check_options, overridden
from prelayer.engine.inputs.sources import open_source, split_page
from prelayer.engine.inputs.videos import read_video
from prelayer.engine.request.messages import Part
from prelayer.engine.request.schema import Request

MAX_FILE_BYTES = {"image": 2**28, "video": 2**32}


class _Video(str):
    """Passes through the processor as a URL would, and comes to `_fetch_videos`."""

    part: Part


class MediaProcessor:
    def __init__(self, processor: ProcessorMixin, chat: ChatTemplate, reader: MediaReader, allows_remote: bool) -> None:
        self._processor, self._chat, self._reader, self._allows_remote = processor, chat, reader, allows_remote

    def check(self, request: Request) -> None:
        """A processor passes over a kind of media, and an option, that it does not know."""
        kinds = {part.type for part in request.media}
        for kind in sorted(kinds):
            if getattr(self._processor, f"{kind}_processor", None) is None:
                raise ValueError(f"the request has {kind} parts, but {type(self._processor).__name__} reads none")
        check_options(self._processor, kinds, request.mm_processor_kwargs)

    def set_up_worker(self) -> None:
        limits.limit_resizing()

    def read(self, request: Request, folder: Path) -> tuple[list[int], Media | None]:
        """Relative paths start at `folder`. It changes the processor, which is this process's own copy."""
        limits.start_request()
        options = request.mm_processor_kwargs
        images, videos = (getattr(self._processor, f"{kind}_processor", None) for kind in ("image", "video"))
        if videos is not None:  # its decoder has no limits, and fetches any URL
            videos.fetch_videos = functools.partial(self._fetch_videos, folder, options)
        try:
            with overridden(images, options), overridden(videos, options):
                inputs = dict(self._chat.inputs(request, functools.partial(self._read, folder), options))
        except NamedError:
            raise
        except Exception as error:
            given = f" with mm_processor_kwargs {shortened(options, 200)}" if options else ""
            raise ValueError(
                f"the model's processor cannot read the request{given}: {shortened(error) or repr(error)}"
            ) from error
        token_ids = inputs.pop("input_ids")[0].tolist() if "input_ids" in inputs else []  # TrOCR reads only pixels
        if self._reader.needs_token_types and "mm_token_type_ids" not in inputs:  # Cosmos 3's processor leaves them out
            inputs["mm_token_type_ids"] = self._processor.create_mm_token_type_ids([token_ids])
        return token_ids, self._reader.read(token_ids, inputs)

    def _read(self, folder: Path, part: Part) -> list[object]:
        if part.type == "video":
            video = _Video("video")
            video.part = part
            return [video]
        with _named(part):
            if isinstance(part.value, Image.Image):
                return [as_shown(part.value)]
            source, page = split_page(part.value, folder) if isinstance(part.value, str) else (part.value, None)
            with self._open(folder, source, "image") as file:
                return list(read_pages(file, page))

    def _fetch_videos(
        self, folder: Path, options: dict[str, object], videos: list[_Video], sample_indices_fn: Sample | None = None
    ) -> object:
        chooser, read = FrameChooser(self._processor.video_processor, sample_indices_fn, options), []
        for index, video in enumerate(videos):
            with _named(video.part), self._open(folder, video.part.value, "video") as file:
                read.append(read_video(file, functools.partial(chooser.choose, len(videos) - index)))
        return list(zip(*read, strict=True))

    def _open(self, folder: Path, source: object, kind: str) -> IO[bytes]:
        if isinstance(source, bytes):
            check_size(len(source), MAX_FILE_BYTES[kind], "it")
            return io.BytesIO(source)
        return open_source(str(source), folder, MAX_FILE_BYTES[kind], self._allows_remote)


@contextmanager
def _named(part: Part) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each format's decoder has errors of its own
        name = f"of {len(part.value)} bytes" if isinstance(part.value, bytes) else repr(shortened(part.value, 200))
        reason = shortened(getattr(error, "strerror", None) or error) or type(error).__name__
        raise NamedError(f"{part.type} {name} cannot be read: {reason}") from error
