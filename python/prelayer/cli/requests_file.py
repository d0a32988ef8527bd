"""The requests file of `prelayer generate`: a JSON object per line."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from prelayer._checks import show, whole
from prelayer._files import parse_object, read_text, without_point
from prelayer._text import shortened
from prelayer.adapters.embeds import load_embeds
from prelayer.adapters.schema import PromptAdapterRequest
from prelayer.cli.terminal import describe
from prelayer.config.hub import is_hub_id

MAX_BYTES, MAX_LINES, MAX_LINE_LENGTH = 2**30, 2**20, 2**27

_PROMPTS = {"prompt": str, "messages": list, "prompt_token_ids": list, "prompt_embeds": str}
_FIELDS = {**_PROMPTS, "adapter": str, "task_id": int}
_KINDS = {str: "a string", list: "a list", int: "an integer"}
_ROLES = ("system", "user", "assistant", "tool")


@dataclass
class Line:
    """One request, or its `error`. Of an adapter, only the config has been read."""

    source: str
    fields: dict[str, Any]
    adapter: PromptAdapterRequest | None = None
    prompt_embeds: Tensor | None = None
    error: str | None = None

    @property
    def label(self) -> str:
        parts = ["embeddings"] if self.prompt_embeds is not None else []
        parts += [f"adapter {shortened(self.fields['adapter'])}"] if "adapter" in self.fields else []
        return ", ".join(parts) or ("unread" if self.error and not self.fields else "plain")


def read_requests(path: Path) -> list[Line]:
    """Raises only if the file as a whole is unusable. Blank lines are skipped."""
    adapters: dict[tuple[str | Path, int | None], PromptAdapterRequest] = {}
    content = read_text(path, MAX_BYTES, may_wait=True)
    if _is_indented_json(content):
        raise ValueError(f"{path} is one JSON value over several lines; write each request as an object on one line")
    texts = re.split(r"\r\n|\r|\n", content.rstrip(), maxsplit=MAX_LINES)
    if len(texts) > MAX_LINES:
        raise ValueError(f"{path} has more than the limit of {MAX_LINES} lines")
    lines = []
    for number, text in enumerate(texts, start=1):
        if not text.lstrip("\ufeff").strip():
            continue
        line = Line(f"{path.name}, line {number}", {})
        lines.append(line)
        try:
            if len(text) > MAX_LINE_LENGTH:
                raise ValueError(f"the request has {len(text)} characters, over the limit of {MAX_LINE_LENGTH}")
            line.fields = fields = _checked_fields(parse_object(text, "the request"))
            if "adapter" in fields:
                key = _adapter_source(path.parent, fields["adapter"]), fields.get("task_id")
                if key not in adapters:
                    adapters[key] = PromptAdapterRequest.from_path(key[0], 1 + len(adapters), key[1])
                line.adapter = adapters[key]
            if "prompt_embeds" in fields:
                line.prompt_embeds = load_embeds(path.parent / fields["prompt_embeds"])
        except (ImportError, OSError, TypeError, ValueError) as error:
            line.error = shortened(describe(error), 2000)
    if not lines:
        raise ValueError(f"{path} holds no requests")
    return lines


def _adapter_source(folder: Path, name: str) -> str | Path:
    """A hub id, unless it could be a path from `folder`. Two spellings of one folder give one path."""
    if not name.strip():
        raise ValueError(f"adapter is {show(name)}; leave it out, or write null, for none")
    if is_hub_id(name) and not os.path.lexists(folder / name.partition("/")[0]):
        return name
    return Path(os.path.realpath(folder / name))


def _is_indented_json(content: str) -> bool:
    if len(content) > MAX_LINE_LENGTH or re.search(r"[\r\n]", content.strip()) is None:
        return False
    try:
        json.loads(content)
    except (RecursionError, ValueError):
        return False
    return True


def _checked_fields(request: dict[str, Any]) -> dict[str, Any]:
    request = {name: without_point(value) if name == "task_id" else value for name, value in request.items()}
    for name, value in request.items():
        if name not in _FIELDS:
            raise ValueError(f"unknown field {show(name)}; the fields are {', '.join(_FIELDS)}")
        if value is not None and type(value) is not _FIELDS[name]:
            raise TypeError(f"{name} must be {_KINDS[_FIELDS[name]]}, got {show(value)}")
    fields = {name: value for name, value in request.items() if value is not None}
    prompts = [name for name in _PROMPTS if name in fields]
    if len(prompts) != 1:
        raise ValueError(f"give exactly one of {', '.join(_PROMPTS)}; got {' and '.join(prompts) or 'none'}")
    if "prompt_embeds" in fields and not fields["prompt_embeds"].strip():
        raise ValueError(f"prompt_embeds must name a file, got {show(fields['prompt_embeds'])}")
    if "task_id" in fields and "adapter" not in fields:
        raise ValueError(f"task_id is {fields['task_id']}, but there is no adapter")
    for i, message in enumerate(fields.get("messages", ())):
        if not (isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise TypeError(f"messages[{i}] must have a string role and content, got {show(message)}")
        # A chat template would copy "User" into the prompt as a role that the model has never seen.
        if (role := message["role"].strip().lower()) in _ROLES and role != message["role"]:
            raise ValueError(f"messages[{i}] has role {show(message['role'])}; write {role!r}")
    if ids := fields.get("prompt_token_ids"):
        fields["prompt_token_ids"] = [whole(f"prompt_token_ids[{i}]", without_point(x)) for i, x in enumerate(ids)]
    return fields


def token_ids(line: Line, tokenizer: Any) -> list[int]:
    """The ids of a line's text, if it has any."""
    fields = line.fields
    name = "prompt" if "prompt" in fields else "messages"
    if name not in fields:
        return list(fields.get("prompt_token_ids", ()))
    try:
        if name == "prompt":
            return list(tokenizer(fields[name])["input_ids"])
        return list(
            tokenizer.apply_chat_template(fields[name], add_generation_prompt=True, return_dict=True)["input_ids"]
        )
    except Exception as error:  # a chat template is a program, and may raise anything
        raise ValueError(f"{name} {show(fields[name])} cannot be tokenized: {shortened(error)}") from error
