"""Turns text and messages into token ids and pixels, with the model's tokenizer, chat template and processor."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from prelayer._checks import show
from prelayer._text import shortened
from prelayer.engine.inputs import decoding
from prelayer.engine.inputs.media import Media, MediaReader
from prelayer.engine.inputs.sources import open_source
from prelayer.engine.request import Message, Part, Request

MAX_FILE_BYTES = {"image": 2**28, "video": 2**32}

_TRIAL_TEXT = 'it\'s\n"so"'  # which no repr or JSON leaves as it is
_NOT_FOR_REQUESTS = {"return_tensors", "device", "data_format", "input_data_format", "video_metadata"}
_PIECE = 2**16  # characters
_MAX_TOKEN_LENGTH, _TOKENS_AT_CUT = 256, 32


class _NamedError(ValueError):
    """Its message needs no more words around it."""


class _Video(str):
    """Passes through the processor as a URL would, and comes to `_fetch_videos`."""

    read: Callable[[decoding.FrameSampler | None], decoding.Video]


def _fetch_videos(videos: list[_Video], sample_indices_fn: decoding.FrameSampler | None = None) -> object:
    return list(zip(*(video.read(sample_indices_fn) for video in videos), strict=True))


class ChatReader:
    """`processor` is a string for a model that has none, and says why."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        processor: ProcessorMixin | str,
        media: MediaReader,
        allows_remote: bool,
    ) -> None:
        self._tokenizer, self._processor, self._media, self._allows_remote = tokenizer, processor, media, allows_remote
        self._takes_parts: dict[str, bool] = {}

    def check(self, request: Request, max_length: int) -> None:
        """Tokenizing takes a hundred times a text's memory. So a long one is first counted in pieces."""
        texts = [request.prompt or "", *(str(part.value) for part in request.parts if part.type == "text")]
        if (size := sum(map(len, texts))) > _PIECE:
            count, text = size // _MAX_TOKEN_LENGTH, "".join(texts)
            for start in range(0, size if count <= max_length else 0, _PIECE):
                piece = self._tokenizer.tokenize(text[start : start + _PIECE].encode(errors="replace").decode())
                if (count := (count if start else 0) + len(piece) - _TOKENS_AT_CUT) > max_length:
                    break
            if count > max_length:
                raise ValueError(f"the prompt's {size} characters are more than the limit of {max_length} tokens")
        if kinds := {part.type for part in request.media}:
            self._check_processor(sorted(kinds), request.mm_processor_kwargs)

    def token_ids(self, request: Request) -> list[int]:
        """Of a request without media."""
        try:
            if request.messages is None:
                return list(self._tokenizer(request.prompt)["input_ids"])
            if getattr(self._processor, "chat_template", None) and self._reads_parts("user"):
                return list(self._apply_template(request, lambda part: part.value)["input_ids"][0].tolist())
            messages = [_as_dict(message, _joined(message)) for message in request.messages]
            encoded = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
            return list(encoded["input_ids"])
        except Exception as error:  # a chat template is a program, and may raise anything
            name = f"prompt {show(request.prompt)}" if request.messages is None else "messages"
            raise ValueError(f"{name} cannot be tokenized: {shortened(error)}") from error

    def set_up_worker(self) -> None:
        """These changes are for a process of our own."""
        decoding.limit_resizing()
        if videos := getattr(
            self._processor, "video_processor", None
        ):  # its decoder has no limits, and fetches any URL
            videos.fetch_videos = _fetch_videos

    def read_media(self, request: Request, folder: Path) -> tuple[list[int], Media | None]:
        """Runs in a worker process."""
        decoding.start_request()
        try:
            inputs = dict(self._apply_template(request, functools.partial(self._content, folder)))
        except _NamedError:
            raise
        except Exception as error:
            raise ValueError(
                f"the model's processor cannot read the messages: {shortened(error) or repr(error)}"
            ) from error
        token_ids = inputs.pop("input_ids")[0].tolist()
        return token_ids, self._media.read(token_ids, inputs)

    def _check_processor(self, kinds: list[str], options: dict[str, object]) -> None:
        """A processor passes over a kind of media, and an option, that it does not know."""
        processor, known = self._processor, set()
        if isinstance(processor, str):
            raise ValueError(f"the request has {' and '.join(kinds)} parts, but {processor}")
        for kind in ("image", "video"):
            if (own := getattr(processor, f"{kind}_processor", None)) is not None:
                known |= set(own.valid_kwargs.__annotations__) - _NOT_FOR_REQUESTS
            elif kind in kinds:
                raise ValueError(f"the request has {kind} parts, but {type(processor).__name__} reads none")
        if unknown := sorted(set(options) - known):
            raise ValueError(f"mm_processor_kwargs has {show(unknown[0])}; this model's are {', '.join(sorted(known))}")

    def _reads_parts(self, role: str) -> bool:
        """Some templates pass over content that is a string, and others print a list as Python would."""
        role = role if role in ("system", "user", "tool") else "assistant"
        if role not in self._takes_parts:
            own, other = (
                {"role": r, "content": [{"type": "text", "text": t}]} for r, t in ((role, _TRIAL_TEXT), ("user", "a"))
            )
            messages = [own] if role == "user" else [own, other] if role == "system" else [other, own]
            try:
                self._takes_parts[role] = _TRIAL_TEXT in self._template(messages)
            except Exception:  # as when it adds the list to a string
                self._takes_parts[role] = False
        return self._takes_parts[role]

    @property
    def _template(self) -> Callable[..., Any]:
        return getattr(self._processor, "apply_chat_template")  # type: ignore[no-any-return]  # noqa: B009

    def _apply_template(self, request: Request, content_of: Callable[[Part], object]) -> BatchFeature:
        messages = []
        for message in request.messages or ():
            if self._reads_parts(message.role):
                messages.append(_as_dict(message, [{"type": p.type, p.type: content_of(p)} for p in message.content]))
            elif all(part.type == "text" for part in message.content):
                messages.append(_as_dict(message, _joined(message)))
            else:
                raise _NamedError(f"the model's chat template takes only text from the role {show(message.role)}")
        options = {"processor_kwargs": dict(request.mm_processor_kwargs)} if request.media else {}
        return self._template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **options
        )

    def _content(self, folder: Path, part: Part) -> object:
        if not isinstance(part.value, str):
            return decoding.as_shown(part.value)
        if part.type == "image":
            with self._opened(folder, part) as file:
                return decoding.image(file)
        if part.type == "video":
            video = _Video("video")
            video.read = functools.partial(self._video, folder, part)
            return video
        return part.value

    def _video(self, folder: Path, part: Part, sample: decoding.FrameSampler | None) -> decoding.Video:
        with self._opened(folder, part) as file:
            return decoding.video(file, sample)

    @contextmanager
    def _opened(self, folder: Path, part: Part) -> Iterator[IO[bytes]]:
        try:
            with open_source(str(part.value), folder, MAX_FILE_BYTES[part.type], self._allows_remote) as file:
                yield file
        except Exception as error:  # each format's decoder has errors of its own
            reason = shortened(getattr(error, "strerror", None) or error) or type(error).__name__
            raise _NamedError(f"{part.type} {shortened(part.value, 200)!r} cannot be read: {reason}") from error


def _as_dict(message: Message, content: object) -> dict[str, object]:
    return {"role": message.role, "content": content, **(message.model_extra or {})}


def _joined(message: Message) -> str:
    return "\n".join(str(part.value) for part in message.content)
