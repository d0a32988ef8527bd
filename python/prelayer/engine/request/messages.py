"""Chat messages and their parts, in the spellings of OpenAI's two APIs and of transformers."""

import json
import os
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Literal

from PIL import Image
from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from prelayer._checks import show
from prelayer.engine.inputs.limits import check_pixels
from prelayer.engine.request.fields import Fields, plain

_ROLES = ("system", "developer", "user", "assistant", "tool")
# For each type of part, its kind and the keys that may hold its content.
_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text"), ("text", ("text",))),
    "refusal": ("text", ("refusal",)),
    **dict.fromkeys(("image_url", "input_image"), ("image", ("image_url",))),
    "image": ("image", ("image", "url", "path")),
    "image_pil": ("image", ("image_pil",)),
    "file": ("image", ("file",)),
    "input_file": ("image", ("file_data", "file_url")),
    "video_url": ("video", ("video_url",)),
    "video": ("video", ("video", "url", "path")),
}
_IDLE = ("type", "detail", "filename", "uuid", "annotations", "logprobs", "cache_control", "prompt_cache_breakpoint")


class Part(Fields):
    type: Literal["text", "image", "video"]
    value: str | bytes | Image.Image  # the text; or a URL, a path, a file's bytes, or the image itself

    @model_validator(mode="before")
    @classmethod
    def _from_any_spelling(cls, part: object) -> object:
        if not isinstance(part, dict) or not isinstance(part.get("type"), str) or part["type"] not in _PARTS:
            raise ValueError(f"must be an object whose type is one of {', '.join(_PARTS)}, got {show(part)}")
        kind, keys = _PARTS[part["type"]]
        value = _only(part, keys)
        if isinstance(value, dict) and kind != "text":  # OpenAI's, or a row of a Hugging Face dataset
            value = value.get("bytes") or _only(value, ("url", "file_data", "path"))
        if kind == "image" and isinstance(value, Image.Image):
            check_pixels(*value.size)
            return {"type": kind, "value": value.copy()}  # the caller may close or reuse its own
        if not isinstance(value, str if kind == "text" else str | bytes | os.PathLike):
            raise ValueError(f"must have {'a string' if kind == 'text' else 'a URL or a path'}, got {show(value)}")
        return {"type": kind, "value": plain(value)}


def _only(part: Mapping[str, object], keys: tuple[str, ...]) -> object:
    given = [key for key, value in part.items() if key not in _IDLE and value is not None]
    if len(given) != 1 or given[0] not in keys:
        raise ValueError(f"must have {' or '.join(keys)} beside its type, and no more; got {show(given)}")
    return part[given[0]]


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else plain(content)


class Message(Fields):
    model_config = ConfigDict(extra="allow")  # the chat template gets the others

    role: Annotated[str, Field(min_length=1)]
    content: Annotated[list[Part], BeforeValidator(_as_parts)] = []
    tool_calls: list[dict[str, object]] = []

    @field_validator("role")
    @classmethod
    def _check_role(cls, role: str) -> str:
        """A chat template would copy "User" into the prompt as a role that the model has never seen."""
        if role != (meant := unicodedata.normalize("NFKC", role).strip(" .\t\n").lower()) and meant in _ROLES:
            raise ValueError(f"is {show(role)}; write {meant!r}")
        return role

    @field_validator("tool_calls")
    @classmethod
    def _parse_arguments(cls, calls: list[dict[str, object]]) -> list[dict[str, object]]:
        """OpenAI writes them as a string, and templates want an object."""
        for i, call in enumerate(calls):
            if isinstance(function := call.get("function"), dict) and isinstance(function.get("arguments"), str):
                try:
                    calls[i] = call | {"function": function | {"arguments": json.loads(function["arguments"] or "{}")}}
                except (RecursionError, ValueError):
                    raise ValueError(f"has arguments that are not JSON: {show(function['arguments'])}") from None
        return calls

    @model_validator(mode="after")
    def _check_content(self) -> "Message":
        if "content" not in self.model_fields_set and not self.tool_calls:
            raise ValueError("must have a content, or else tool_calls")
        return self
