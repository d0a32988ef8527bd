"""Checks the fields of one request, in our own form or as a line of an OpenAI batch file. It opens no file."""

import dataclasses
import unicodedata
from typing import Any

from prelayer._checks import bounded, show, whole
from prelayer._files import parse_object, without_point
from prelayer._text import shortened
from prelayer.cli.generate.requests_file import MAX_LINE_LENGTH

CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024

_STRING, _LIST, _INTEGER, _NUMBER = ("a string", str), ("a list", list), ("an integer", int), ("a number", int, float)
_PROMPTS = {"prompt": _STRING, "messages": _LIST, "prompt_token_ids": _LIST, "prompt_embeds": _STRING}
_LENGTHS = ("max_tokens", "max_completion_tokens", "max_new_tokens")
_FIELDS: dict[str, tuple[Any, ...]] = {
    "id": ("a string or an integer", str, int),
    **_PROMPTS,
    "adapter": _STRING,
    "task_id": _INTEGER,
    "mm_processor_kwargs": ("an object", dict),
    **dict.fromkeys(_LENGTHS, _INTEGER),
    "temperature": _NUMBER,
    "top_p": _NUMBER,
    "top_k": _INTEGER,
    "stop": ("a string or a list", str, list),
}
_ENVELOPE = ("custom_id", "method", "url", "body")
# OpenAI's fields that change no answer, and those that change none at one value.
_IDLE = ("model", "user", "metadata", "store")
_NEUTRAL = {"n": 1, "stream": False, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": False}
_ROLES = ("system", "user", "assistant", "tool")
# For each type of part, its kind and the keys that may hold its content.
_PARTS = {
    "text": ("text", ("text",)),
    "image_url": ("image", ("image_url",)),
    "video_url": ("video", ("video_url",)),
    "image": ("image", ("image", "url", "path")),
    "video": ("video", ("video", "url", "path")),
}


@dataclasses.dataclass
class Heading:
    """What an answer needs from its request. It is filled in as far as the request can be read."""

    line: int
    id: Any = None
    batch_url: str | None = None  # set for a line of a batch file
    label: str = "unread"
    stops: tuple[str, ...] = ()


def read_fields(text: str, heading: Heading) -> dict[str, Any]:
    """The fields that are not null. A length is under max_tokens, and a part is {"type": kind, kind: a string}."""
    if len(text) > MAX_LINE_LENGTH:
        raise ValueError(f"the request is over the limit of {MAX_LINE_LENGTH} characters")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"column {error.start + 1} is not valid text; save the file as UTF-8") from None
    request = parse_object(text, "the request")
    if "custom_id" in request or "body" in request:
        request = _body(request, heading)
    elif type(request.get("id")) in (str, int):
        heading.id = request["id"]

    fields = {}
    for name, value in request.items():
        if name not in _FIELDS:
            raise ValueError(f"unknown field {show(name)}; the fields are {', '.join(_FIELDS)}")
        if value is not None:
            described, *types = _FIELDS[name]
            fields[name] = without_point(value) if _FIELDS[name] is _INTEGER else value
            if type(fields[name]) not in types:
                raise TypeError(f"{name} must be {described}, got {show(value)}")
    _check_prompt(fields)
    if lengths := {name: bounded(name, fields.pop(name), 1) for name in _LENGTHS if name in fields}:
        if len(set(lengths.values())) > 1:
            raise ValueError(f"give one length, got {lengths}")
        fields["max_tokens"] = min(lengths.values())
    heading.stops, heading.label = _stops(fields.get("stop", [])), _label(fields)
    return fields


def parts_of(fields: dict[str, Any]) -> list[dict[str, Any]]:
    return [part for m in fields.get("messages", ()) if isinstance(m["content"], list) for part in m["content"]]


def _body(line: dict[str, Any], heading: Heading) -> dict[str, Any]:
    url, body = line.get("url"), line.get("body")
    heading.id, heading.batch_url = line.get("custom_id"), COMPLETION_URL if url == COMPLETION_URL else CHAT_URL
    if set(line) != set(_ENVELOPE):
        heading.id = heading.id if isinstance(heading.id, str) else None
        raise ValueError(f"a line of a batch file has exactly {', '.join(_ENVELOPE)}; got {show(list(line))}")
    if not isinstance(heading.id, str):
        heading.id = None
        raise TypeError(f"custom_id must be a string, got {show(line['custom_id'])}")
    if line["method"] != "POST" or url != heading.batch_url:
        got = f"{show(line['method'])} and {show(url)}"
        raise ValueError(f"method and url must be POST and {CHAT_URL} or {COMPLETION_URL}, got {got}")
    if not isinstance(body, dict):
        raise TypeError(f"body must be an object, got {show(body)}")
    if (url == CHAT_URL) != (body.get("messages") is not None):
        raise ValueError(f"url is {url}, but messages go to {CHAT_URL} and only they do")
    for name, neutral in _NEUTRAL.items():
        if body.get(name) not in (None, neutral):
            raise ValueError(f"{name} can only be {str(neutral).lower()}, got {show(body[name])}")
    if isinstance(body.get("prompt"), list):
        body["prompt_token_ids"] = body.pop("prompt")
    return {name: value for name, value in body.items() if name not in (*_IDLE, *_NEUTRAL)}


def _check_prompt(fields: dict[str, Any]) -> None:
    prompts = [name for name in _PROMPTS if name in fields]
    if len(prompts) != 1:
        raise ValueError(f"give exactly one of {', '.join(_PROMPTS)}; got {' and '.join(prompts) or 'none'}")
    if not fields.get("prompt_embeds", "-").strip():
        raise ValueError(f"prompt_embeds must name a file, got {show(fields['prompt_embeds'])}")
    if not fields.get("adapter", "-").strip():
        raise ValueError(f"adapter is {show(fields['adapter'])}; leave it out, or write null, for none")
    if "task_id" in fields and "adapter" not in fields:
        raise ValueError(f"task_id is {fields['task_id']}, but there is no adapter")
    if ids := fields.get("prompt_token_ids"):
        fields["prompt_token_ids"] = [whole(f"prompt_token_ids[{i}]", without_point(x)) for i, x in enumerate(ids)]
    for i, message in enumerate(fields.get("messages", ())):
        role, content = (message.get(key) if isinstance(message, dict) else None for key in ("role", "content"))
        if not isinstance(role, str) or not isinstance(content, str | list):
            raise TypeError(
                f"messages[{i}] must have a string role, and a string or a list as content, got {show(message)}"
            )
        # A chat template would copy "User" into the prompt as a role that the model has never seen.
        if role != (meant := unicodedata.normalize("NFKC", role).strip(" .\t\n").lower()) and meant in _ROLES:
            raise ValueError(f"messages[{i}] has role {show(role)}; write {meant!r}")
        if isinstance(content, list):
            message["content"] = [_part(f"messages[{i}].content[{j}]", part) for j, part in enumerate(content)]


def _part(name: str, part: Any) -> dict[str, str]:
    if not isinstance(part, dict) or not isinstance(part.get("type"), str) or part["type"] not in _PARTS:
        raise ValueError(f"{name} must be an object whose type is one of {', '.join(_PARTS)}, got {show(part)}")
    kind, keys = _PARTS[part["type"]]
    given = [key for key, value in part.items() if key != "type" and value is not None]
    if len(given) != 1 or given[0] not in keys:
        raise ValueError(f"{name} must have {' or '.join(keys)} beside its type, and no more; got {show(given)}")
    value = part[given[0]]
    if isinstance(value, dict) and part["type"].endswith("_url") and set(value) - {"detail"} == {"url"}:
        value = value["url"]
    if not isinstance(value, str):
        raise TypeError(
            f"{name}.{given[0]} must be {'a string' if kind == 'text' else 'a URL or a path'}, got {show(value)}"
        )
    return {"type": kind, kind: value}


def _stops(stop: Any) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else stop
    if len(stops) > MAX_STOPS or not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in stops):
        raise ValueError(
            f"stop must be up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters, got {show(stop)}"
        )
    return tuple(stops)


def _label(fields: dict[str, Any]) -> str:
    words = ["embeddings"] if "prompt_embeds" in fields else []
    words += [f"adapter {shortened(fields['adapter'])}"] if "adapter" in fields else []
    for part in parts_of(fields):
        if (kind := part["type"]) != "text":
            words.append(kind if part[kind].startswith("data:") else f"{kind} {shortened(part[kind], 200)}")
    return ", ".join(words) or "plain"
