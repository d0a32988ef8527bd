"""The fields of a request, as a line of a file or as a dict. Checking them opens no file."""

import os
import unicodedata
from collections.abc import Callable, Mapping
from typing import Annotated, Literal, TypeVar

from PIL import Image
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from torch import Tensor

from prelayer._checks import INT32_MAX, show
from prelayer._files import without_point
from prelayer.engine.inputs.decoding import check_pixels

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024

_MIN_TEMPERATURE = 1e-5  # anything colder is greedy, as in vLLM
_PROMPTS = ("prompt", "messages", "prompt_token_ids", "prompt_embeds")
_LENGTHS = ("max_tokens", "max_completion_tokens", "max_new_tokens")
_ROLES = ("system", "user", "assistant", "tool")
# For each type of part, its kind and the keys that may hold its content.
_PARTS = {
    "text": ("text", ("text",)),
    "image_url": ("image", ("image_url",)),
    "video_url": ("video", ("video_url",)),
    "image": ("image", ("image", "url", "path")),
    "video": ("video", ("video", "url", "path")),
}
_Self = TypeVar("_Self", bound="Fields")


def _plain(value: object) -> object:
    """What JSON would make of a path, a tuple, or an array or number of numpy's or torch's."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return list(value) if isinstance(value, tuple) else value.tolist() if hasattr(value, "tolist") else value


def _name(value: object) -> object:
    if isinstance(value, Tensor) or not isinstance(value := _plain(value), str) or value.strip():
        return value
    raise ValueError(f"must name a file, or be left out, got {show(value)}")


def _stop(value: object) -> object:
    if callable(value):
        return value
    stops = [value] if isinstance(value, str) else _plain(value)
    is_list = isinstance(stops, list) and all(
        isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in stops
    )
    if not is_list or not isinstance(stops, list) or len(stops) > MAX_STOPS:
        raise ValueError(f"must be up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters, got {show(value)}")
    return stops


def _role(value: object) -> object:
    """A chat template would copy "User" into the prompt as a role that the model has never seen."""
    meant = unicodedata.normalize("NFKC", value).strip(" .\t\n").lower() if isinstance(value, str) else value
    if meant != value and meant in _ROLES:
        raise ValueError(f"is {show(value)}; write {meant!r}")
    return value


Integer = Annotated[int, BeforeValidator(lambda value: without_point(_plain(value)))]
Number = Annotated[float, BeforeValidator(_plain)]
Length = Annotated[Integer, Field(ge=1, le=INT32_MAX)]


class Fields(BaseModel):
    """Nothing is coerced, a null counts as absent, and an unknown field is an error."""

    model_config = ConfigDict(strict=True, extra="forbid", arbitrary_types_allowed=True)

    @classmethod
    def parse(cls: type[_Self], fields: Mapping[str, object]) -> _Self:
        """Raises ValueError, with the first fault in one line."""
        try:
            return cls.model_validate({name: value for name, value in fields.items() if value is not None})
        except ValidationError as errors:
            error = errors.errors(include_url=False)[0]
        # A union adds the name of its member, which has brackets or is a type.
        steps = [step for step in error["loc"] if isinstance(step, int) or not ("[" in step or step in ("str", "int"))]
        name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
        if error["type"] == "extra_forbidden":
            known = f"; the fields are {', '.join(cls.model_fields)}" if len(error["loc"]) == 1 else ""
            raise ValueError(f"unknown field {show(error['loc'][-1] if known else name)}{known}")
        if error["type"] in ("value_error", "missing"):
            raise ValueError(f"{name} {error['ctx']['error'] if 'ctx' in error else 'is missing'}".strip())
        raise ValueError(
            f"{name} must {error['msg'].partition(' should ')[2] or error['msg']}, got {show(error['input'])}"
        )


class Part(Fields):
    """A piece of a message, from OpenAI's spelling or transformers'."""

    type: Literal["text", "image", "video"]
    value: str | Image.Image  # the text, a URL or path, or the image itself

    @model_validator(mode="before")
    @classmethod
    def _from_any_spelling(cls, part: object) -> object:
        if not isinstance(part, dict) or not isinstance(part.get("type"), str) or part["type"] not in _PARTS:
            raise ValueError(f"must be an object whose type is one of {', '.join(_PARTS)}, got {show(part)}")
        kind, keys = _PARTS[part["type"]]
        given = [key for key, value in part.items() if key != "type" and value is not None]
        if len(given) != 1 or given[0] not in keys:
            raise ValueError(f"must have {' or '.join(keys)} beside its type, and no more; got {show(given)}")
        value = part[given[0]]
        if isinstance(value, dict) and part["type"].endswith("_url") and set(value) - {"detail"} == {"url"}:
            value = value["url"]
        if kind == "image" and isinstance(value, Image.Image):
            check_pixels(*value.size)
            return {"type": kind, "value": value.copy()}  # the caller may close or reuse its own
        if not isinstance(value, str | os.PathLike):
            raise ValueError(f"must have {'a string' if kind == 'text' else 'a URL or a path'}, got {show(value)}")
        return {"type": kind, "value": os.fspath(value)}


class Message(Fields):
    model_config = ConfigDict(extra="allow")  # the chat template gets the others

    role: Annotated[str, BeforeValidator(_role)]
    content: Annotated[
        list[Part], BeforeValidator(lambda c: [{"type": "text", "text": c}] if isinstance(c, str) else c)
    ]


class SamplingParams(Fields):
    temperature: Annotated[Number, Field(ge=0, le=1e6)] = 0.0
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[Integer, Field(ge=-1, le=INT32_MAX)] = 0

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _MIN_TEMPERATURE


class Request(SamplingParams):
    id: Annotated[str | int | None, BeforeValidator(_plain)] = None
    prompt: str | None = None
    messages: list[Message] | None = None
    prompt_token_ids: Annotated[list[Integer] | None, BeforeValidator(_plain)] = None
    prompt_embeds: Annotated[str | Tensor | None, BeforeValidator(_name)] = None
    adapter: Annotated[str | None, BeforeValidator(_name)] = None
    task_id: Integer | None = None
    mm_processor_kwargs: dict[str, object] = {}
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    max_new_tokens: Length | None = None
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[str] | Callable[[list[int]], bool], BeforeValidator(_stop)] = []
    metadata: object = None

    @model_validator(mode="after")
    def _check_together(self) -> "Request":
        if len(prompts := [name for name in _PROMPTS if getattr(self, name) is not None]) != 1:
            raise ValueError(f"give exactly one of {', '.join(_PROMPTS)}; got {' and '.join(prompts) or 'none'}")
        if self.task_id is not None and self.adapter is None:
            raise ValueError(f"task_id is {self.task_id}, but there is no adapter")
        lengths = {name: getattr(self, name) for name in _LENGTHS if getattr(self, name)}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"give one length, got {lengths}")
        self.max_tokens = min(lengths.values(), default=None)
        return self

    @property
    def parts(self) -> list[Part]:
        return [part for message in self.messages or () for part in message.content]

    @property
    def media(self) -> list[Part]:
        return [part for part in self.parts if part.type != "text"]
