"""Reads a request in our own form, or as a line of an OpenAI batch file."""

from collections.abc import Mapping
from typing import Literal

from prelayer._checks import show
from prelayer.engine.request import Fields, Request

CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"

# OpenAI's fields that change no answer, and those that change none at one value.
_IDLE = ("model", "user", "store")
_NEUTRAL = {"n": 1, "stream": False, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": False}


class _BatchLine(Fields):
    custom_id: str
    method: Literal["POST"]
    url: Literal["/v1/chat/completions", "/v1/completions"]
    body: dict[str, object]


def batch_url(fields: Mapping[str, object]) -> str | None:
    """None for a request in our own form. Like `id_of`, it takes one that is malformed too."""
    if "custom_id" not in fields and "body" not in fields:
        return None
    return COMPLETION_URL if fields.get("url") == COMPLETION_URL else CHAT_URL


def id_of(fields: Mapping[str, object]) -> str | int | None:
    value = fields.get("custom_id" if batch_url(fields) else "id")
    return value if isinstance(value, str | int) and not isinstance(value, bool) else None


def parse_request(fields: object) -> Request:
    if not isinstance(fields, Mapping):
        raise ValueError(f'a request must be a dict, such as {{"prompt": "..."}}, got {show(fields)}')
    if not batch_url(fields):
        return Request.parse(fields)
    line = _BatchLine.parse(fields)
    if (line.url == CHAT_URL) != (line.body.get("messages") is not None):
        raise ValueError(f"url is {line.url}, but messages go to {CHAT_URL} and only they do")
    for name, neutral in _NEUTRAL.items():
        if line.body.get(name) not in (None, neutral):
            raise ValueError(f"{name} can only be {str(neutral).lower()}, got {show(line.body[name])}")
    body = {name: value for name, value in line.body.items() if name not in (*_IDLE, *_NEUTRAL)}
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError(f"prompt is a list of {len(prompt)} prompts; give each a line of its own")
        body["prompt"] = prompt = prompt[0]
    if isinstance(prompt, list):
        body["prompt_token_ids"] = body.pop("prompt")
    return Request.parse(body | {"id": line.custom_id})
