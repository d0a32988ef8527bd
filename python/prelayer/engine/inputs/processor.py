"""Reads a request's media, and runs the model's processor on them. All but `check` runs in a worker process."""

import functools
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from PIL import Image
from transformers import ProcessorMixin

from prelayer._checks import show
from prelayer._text import shortened
from prelayer.engine.inputs import decoding
from prelayer.engine.inputs.chat import ChatTemplate, NamedError
from prelayer.engine.inputs.media import Media, MediaReader
from prelayer.engine.inputs.sources import open_source
from prelayer.engine.request.messages import Part
from prelayer.engine.request.schema import Request

MAX_FILE_BYTES = {"image": 2**28, "video": 2**32}

_NOT_FOR_REQUESTS = {"return_tensors", "device", "data_format", "input_data_format", "video_metadata"}


class _Video(str):
    """Passes through the processor as a URL would, and comes to `_fetch_videos`."""

    read: Callable[[decoding.FrameSampler | None], decoding.Video]


def _fetch_videos(videos: list[_Video], sample_indices_fn: decoding.FrameSampler | None = None) -> object:
    return list(zip(*(video.read(sample_indices_fn) for video in videos), strict=True))


class MediaProcessor:
    def __init__(self, processor: ProcessorMixin, chat: ChatTemplate, reader: MediaReader, allows_remote: bool) -> None:
        self._processor, self._chat, self._reader, self._allows_remote = processor, chat, reader, allows_remote

    def check(self, request: Request) -> None:
        """A processor passes over a kind of media, and an option, that it does not know."""
        processor, known = self._processor, set()
        kinds, options = {part.type for part in request.media}, request.mm_processor_kwargs
        for kind in ("image", "video"):
            if (own := getattr(processor, f"{kind}_processor", None)) is not None:
                known |= set(own.valid_kwargs.__annotations__) - _NOT_FOR_REQUESTS
            elif kind in kinds:
                raise ValueError(f"the request has {kind} parts, but {type(processor).__name__} reads none")
        if unknown := sorted(set(options) - known):
            raise ValueError(f"mm_processor_kwargs has {show(unknown[0])}; this model's are {', '.join(sorted(known))}")

    def set_up_worker(self) -> None:
        """These changes are for a process of our own."""
        decoding.limit_resizing()
        if videos := getattr(
            self._processor, "video_processor", None
        ):  # its decoder has no limits, and fetches any URL
            videos.fetch_videos = _fetch_videos

    def read(self, request: Request, folder: Path) -> tuple[list[int], Media | None]:
        """Relative paths start at `folder`."""
        decoding.start_request()
        try:
            inputs = dict(
                self._chat.inputs(request, functools.partial(self._read, folder), request.mm_processor_kwargs)
            )
        except NamedError:
            raise
        except Exception as error:
            raise ValueError(
                f"the model's processor cannot read the request: {shortened(error) or repr(error)}"
            ) from error
        token_ids = inputs.pop("input_ids")[0].tolist()
        return token_ids, self._reader.read(token_ids, inputs)

    def _read(self, folder: Path, part: Part) -> list[object]:
        if isinstance(part.value, Image.Image):
            return [decoding.as_shown(part.value)]
        if part.type == "image":
            with self._opened(folder, part) as file:
                return [decoding.image(file)]
        video = _Video("video")
        video.read = functools.partial(self._video, folder, part)
        return [video]

    def _video(self, folder: Path, part: Part, sample: decoding.FrameSampler | None) -> decoding.Video:
        with self._opened(folder, part) as file:
            return decoding.video(file, sample)

    @contextmanager
    def _opened(self, folder: Path, part: Part) -> Iterator[IO[bytes]]:
        source, limit = part.value, MAX_FILE_BYTES[part.type]
        try:
            with (
                io.BytesIO(source)
                if isinstance(source, bytes)
                else open_source(str(source), folder, limit, self._allows_remote) as file
            ):
                yield file
        except Exception as error:  # each format's decoder has errors of its own
            name = f"of {len(source)} bytes" if isinstance(source, bytes) else repr(shortened(source, 200))
            reason = shortened(getattr(error, "strerror", None) or error) or type(error).__name__
            raise NamedError(f"{part.type} {name} cannot be read: {reason}") from error
