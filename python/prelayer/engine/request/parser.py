"""Reads a request in our own form, or as a line of a batch file of OpenAI, Azure or vLLM."""

import os
from collections.abc import Mapping
from typing import Literal

from prelayer._checks import show
from prelayer.config.hub import absolute
from prelayer.engine.request.fields import Fields
from prelayer.engine.request.responses import as_chat_body
from prelayer.engine.request.schema import CONSTRAINTS, LENGTHS, PROMPTS, Request

Endpoint = Literal["chat/completions", "completions", "responses"]

_ENDPOINTS: tuple[Endpoint, ...] = ("chat/completions", "completions", "responses")
_URLS = {f"{version}/{endpoint}": endpoint for endpoint in _ENDPOINTS for version in ("/v1", "")}
# Fields of those servers that change no answer,
_IDLE = frozenset(
    [
        "user",
        "store",
        "service_tier",
        "stream",
        "stream_options",
        "stream_interval",
        "parallel_tool_calls",
        "prediction",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "priority",
        "request_id",
        "session_id",
        "cache_salt",
        "background",
        "background_options",
        "storage_routing",
        "max_tool_calls",
        "truncation_side",
    ]
)
# and those that change none at one value, or when they are empty.
_NEUTRAL: dict[str, object] = {
    **dict.fromkeys(
        ["echo", "use_beam_search", "return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"], False
    ),
    **{name: [] for name in ("bad_words", "functions", "logprob_token_ids")},
    **{name: {} for name in ("media_io_kwargs", "vllm_xargs")},
    **dict.fromkeys(["spaces_between_special_tokens", "include_reasoning"], True),
    "suffix": "",
    "length_penalty": 1,
    "modalities": ["text"],
    "verbosity": "medium",
    "function_call": "none",
    "truncation": "disabled",
}
_GUIDED = {f"guided_{name}": name for name in ("json", "regex", "choice")}  # as earlier releases of vLLM spell them


class _BatchLine(Fields):
    custom_id: str
    method: Literal["POST"]
    url: str
    body: dict[str, object]


def endpoint_of(fields: Mapping[str, object]) -> Endpoint | None:
    """None for a request in our own form. Like `id_of`, it takes one that is malformed too."""
    if "custom_id" not in fields and "body" not in fields:
        return None
    return _URLS.get(str(fields.get("url")), "chat/completions")


def id_of(fields: Mapping[str, object]) -> str | int | None:
    value = fields.get("custom_id" if endpoint_of(fields) else "id")
    return value if isinstance(value, str | int) and not isinstance(value, bool) else None


class RequestParser:
    """Raises ValueError for bad `defaults`.

    Args:
        defaults: Fields for the requests that lack them.
        prompt_adapters: Folders or hub ids, by the names that a request's `model` may give.
    """

    def __init__(
        self,
        defaults: Mapping[str, object] | None = None,
        prompt_adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    ) -> None:
        for name, value in (("defaults", defaults), ("prompt_adapters", prompt_adapters)):
            if not isinstance(value, Mapping | None):
                raise TypeError(f"{name} must be a dict, got {show(value)}")
        self._adapters = {name: absolute(path) for name, path in (prompt_adapters or {}).items()}
        self._defaults: dict[str, object] = {}
        try:
            given = _without_idle(defaults or {})
            stand_in = {"prompt": ""} if given.get("images") else {"messages": [{"role": "user", "content": ""}]}
            self.parse(given if given.keys() & PROMPTS else given | stand_in | {"add_special_tokens": None})
        except ValueError as error:
            raise ValueError(f"defaults: {error}") from None
        self._defaults = given

    def parse(self, fields: object) -> Request:
        """Raises ValueError, which names the first bad field."""
        if not isinstance(fields, Mapping):
            raise ValueError(f'a request must be a dict, such as {{"prompt": "..."}}, got {show(fields)}')
        own = _without_idle(_body(fields) if endpoint_of(fields) else fields)
        groups = PROMPTS, LENGTHS, CONSTRAINTS, ("logprobs", "top_logprobs"), ("adapter", "task_id")
        replaced = {name for group in groups if own.keys() & group for name in group}
        name = own.get("model", self._defaults.get("model"))
        if (path := self._adapters.get(str(name))) and own.setdefault("adapter", path) != path:
            raise ValueError(f"model names the adapter {show(name)}, but adapter is {show(own['adapter'])}")
        return Request.parse({name: value for name, value in self._defaults.items() if name not in replaced} | own)


def _without_idle(fields: Mapping[str, object]) -> dict[str, object]:
    own = {name: value for name, value in fields.items() if value is not None and name not in _IDLE}
    for name, neutral in (_NEUTRAL | {"best_of": own.get("n", 1)}).items() if own.keys() - Request.model_fields else ():
        if (value := own.pop(name, neutral)) != neutral:
            raise ValueError(f"{name} can only be {show(neutral)}, got {show(value)}")
    guided = {_GUIDED[name]: own.pop(name) for name in _GUIDED if name in own}
    if guided and own.setdefault("structured_outputs", guided) is not guided:
        raise ValueError(f"give guided_{next(iter(guided))} or structured_outputs, not both")
    return own


def _body(fields: Mapping[str, object]) -> dict[str, object]:
    line = _BatchLine.parse(fields)
    if line.url not in _URLS:
        raise ValueError(f"url must be /v1/{', /v1/'.join(_ENDPOINTS)}, got {show(line.url)}")
    body = as_chat_body(line.body) if _URLS[line.url] == "responses" else dict(line.body)
    if (_URLS[line.url] == "completions") == (body.get("messages") is not None):
        raise ValueError(f"url is {line.url}, but messages go to /v1/chat/completions and only they do")
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError(f"prompt is a list of {len(prompt)} prompts; give each a line of its own")
        body["prompt"] = prompt = prompt[0]
    if isinstance(prompt, list):
        body["prompt_token_ids"] = body.pop("prompt")
    return body | {"id": line.custom_id}
