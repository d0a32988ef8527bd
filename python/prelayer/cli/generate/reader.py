"""Turns a request's fields into a `Request`, with the model's tokenizer and processor. Worker threads call it."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from prelayer._checks import show
from prelayer._text import shortened
from prelayer.adapters.embeds import load_embeds
from prelayer.adapters.schema import PromptAdapterRequest
from prelayer.cli.generate.fields import parts_of
from prelayer.cli.generate.model import Loaded
from prelayer.cli.generate.sources import local_path, open_source
from prelayer.config.hub import is_hub_id
from prelayer.integrations.serving import Request

MAX_FILE_BYTES = {"image": 2**28, "video": 2**32}

_SAMPLING = ("temperature", "top_p", "top_k")
_NOT_FOR_REQUESTS = {"return_tensors", "device", "data_format", "input_data_format", "video_metadata"}


class _NamedError(ValueError):
    """It names its picture or video already."""


class _Video(str):
    """Passes through the processor as a URL would, and comes to `_fetch_videos`."""

    read: Callable[[Any], Any]


def _fetch_videos(videos: list[_Video], sample_indices_fn: Any = None) -> list[Any]:
    return list(zip(*(video.read(sample_indices_fn) for video in videos), strict=True))


class Reader:
    def __init__(self, loaded: Loaded, folder: Path, allows_remote: bool, max_length: int) -> None:
        self._loaded, self._folder, self._allows_remote = loaded, folder, allows_remote
        self._max_shape = max_length, loaded.model.get_input_embeddings().weight.size(1)
        self._adapter = functools.lru_cache(4096)(
            functools.partial(PromptAdapterRequest.from_path, prompt_adapter_id=1)
        )
        if hasattr(loaded.processor, "video_processor"):  # its own decoder has no limits, and fetches any URL
            loaded.processor.video_processor.fetch_videos = _fetch_videos

    def request(self, fields: dict[str, Any], stops: tuple[str, ...]) -> Request:
        more = {name: fields[name] for name in _SAMPLING if name in fields}
        if "adapter" in fields:
            more["adapter"] = self._adapter(
                adapter_source(self._folder, fields["adapter"]), task_id=fields.get("task_id")
            )
        if "prompt_embeds" in fields:
            path = local_path(self._folder, fields["prompt_embeds"])
            more["prompt_embeds"] = load_embeds(path, max_shape=self._max_shape)
        if stops:
            more["stop"] = functools.partial(
                self._ends_in, stops, max(len(stop.encode("utf-8", "replace")) for stop in stops)
            )
        if any(part["type"] != "text" for part in parts_of(fields)):
            more["media"] = self._processed(fields)
            ids = more["media"].pop("input_ids")[0]
        else:
            ids = self._token_ids(fields)
        return Request(ids, max_new_tokens=fields.get("max_tokens"), **more)

    def _ends_in(self, stops: tuple[str, ...], num_bytes: int, tokens: list[int]) -> bool:
        """The last tokens are enough to rule a stop out. Alone they may read differently, so all confirm one."""
        parts = tokens[-num_bytes - 4 :], tokens
        return all(any(stop in text for stop in stops) for text in map(self._loaded.text, parts))

    def _token_ids(self, fields: dict[str, Any]) -> Any:
        name, (_, tokenizer, processor, _) = "prompt" if "prompt" in fields else "messages", self._loaded
        if name not in fields:
            return fields.get("prompt_token_ids", ())
        try:
            if name == "prompt":
                return tokenizer(fields[name])["input_ids"]
            if getattr(processor, "chat_template", None):
                return self._apply_template(fields[name], {})["input_ids"][0]
            messages = [message | {"content": _joined(message["content"])} for message in fields[name]]
            return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
        except Exception as error:  # a chat template is a program, and may raise anything
            raise ValueError(f"{name} {show(fields[name])} cannot be tokenized: {shortened(error)}") from error

    def _processed(self, fields: dict[str, Any]) -> dict[str, Any]:
        from prelayer.cli.generate.decoding import Decoder  # text does without Pillow

        options, decoder = fields.get("mm_processor_kwargs", {}), Decoder()
        media = [part for part in parts_of(fields) if part["type"] != "text"]
        self._check_processor({part["type"] for part in media}, options)
        for part in media:
            url = part[part["type"]]
            if part["type"] == "image":
                with self._opened("image", url) as file:
                    part["image"] = decoder.picture(file)
            else:
                part["video"] = video = _Video("video")
                video.read = functools.partial(self._video, decoder, url)
        try:
            return dict(self._apply_template(fields["messages"], options))
        except _NamedError:
            raise
        except Exception as error:
            raise ValueError(f"the model's processor cannot read the messages: {shortened(error)}") from error

    def _check_processor(self, kinds: set[str], options: dict[str, Any]) -> None:
        """A processor passes over a kind of media, and an option, that it does not know."""
        processor, known = self._loaded.processor, set()
        if processor is None:
            raise ValueError(
                f"the request has {' and '.join(sorted(kinds))} parts, but {self._loaded.why_no_processor}"
            )
        for kind in ("image", "video"):
            if (own := getattr(processor, f"{kind}_processor", None)) is not None:
                known |= set(own.valid_kwargs.__annotations__) - _NOT_FOR_REQUESTS
            elif kind in kinds:
                raise ValueError(f"the request has {kind} parts, but {type(processor).__name__} reads none")
        if unknown := sorted(set(options) - known):
            raise ValueError(f"mm_processor_kwargs has {show(unknown[0])}; this model's are {', '.join(sorted(known))}")

    def _apply_template(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> Any:
        # Some templates pass over content that is not a list.
        listed = [
            m | {"content": [{"type": "text", "text": m["content"]}]} if isinstance(m["content"], str) else m
            for m in messages
        ]
        return self._loaded.processor.apply_chat_template(
            listed,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **({"processor_kwargs": dict(options)} if options else {}),
        )

    def _video(self, decoder: Any, url: str, sample: Any) -> Any:
        with self._opened("video", url) as file:
            return decoder.video(file, sample)

    @contextmanager
    def _opened(self, kind: str, url: str) -> Iterator[IO[bytes]]:
        try:
            with open_source(url, self._folder, MAX_FILE_BYTES[kind], self._allows_remote) as file:
                yield file
        except Exception as error:  # each format's decoder has errors of its own
            reason = getattr(error, "strerror", None) or error
            raise _NamedError(f"{kind} {shortened(url, 200)!r} cannot be read: {shortened(reason)}") from error


def adapter_source(folder: Path, name: str) -> str | Path:
    """A hub id, unless it could be a path from `folder`. Two spellings of one folder give one path."""
    if is_hub_id(name) and not os.path.lexists(folder / name.partition("/")[0]):
        return name
    return Path(os.path.realpath(local_path(folder, name)))


def _joined(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
