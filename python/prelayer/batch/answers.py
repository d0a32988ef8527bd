"""The form of an answer: ours, OpenAI's for a line of a batch file, or text for a person."""

import textwrap
from typing import NamedTuple

from prelayer._text import one_line, printable, shortened
from prelayer.batch.openai import outcome_of
from prelayer.engine import Answer, Choice
from prelayer.engine.request.parser import Endpoint
from prelayer.engine.request.schema import Request

BATCH_ID = "batch_req_"


class Origin(NamedTuple):
    """What an answer needs from its line."""

    ordinal: int  # among the requests, from 1
    line: int
    key: str  # stands for the line and for the settings that bear on its answer
    endpoint: Endpoint | None = None  # set for a line of a batch file
    label: str = "unread"


def label_of(request: Request) -> str:
    words = ["embeddings"] if request.prompt_embeds is not None else []
    words += [f"adapter {shortened(request.adapter)}"] if request.adapter else []
    for part in request.media:
        is_named = isinstance(part.value, str) and not part.value.startswith("data:")
        words.append(f"{part.type} {shortened(part.value, 200)}" if is_named else part.type)
    return ", ".join(words) or "plain"


def for_person(origin: Origin, answer: Answer) -> str:
    name = origin.ordinal if answer.id is None else answer.id
    text = "\n---\n".join(choice.text for choice in answer.choices) if answer.error is None else "(failed)"
    return one_line(f"[{name}] {origin.label}") + "\n" + printable(textwrap.indent(text, "    "))


def record_of(origin: Origin, answer: Answer, model: str, with_key: bool) -> dict[str, object]:
    if origin.endpoint:
        return {"id": BATCH_ID + origin.key, "custom_id": answer.id} | outcome_of(
            answer, origin.endpoint, origin.key, model
        )
    record: dict[str, object] = {"key": origin.key} if with_key else {}
    record |= {"line": origin.line, "id": answer.id} | (
        {} if answer.metadata is None else {"metadata": answer.metadata}
    )
    if answer.error is not None:
        return record | {"error": answer.error}
    record |= _sample(answer) | {"prompt_tokens": answer.prompt_tokens}
    return record | ({"choices": [*map(_sample, answer.choices)]} if len(answer.choices) > 1 else {})


def _sample(choice: Choice) -> dict[str, object]:
    fields: dict[str, object] = {
        "token_ids": choice.token_ids,
        "text": choice.text,
        "finish_reason": choice.finish_reason,
    }
    return fields | ({} if choice.logprobs is None else {"logprobs": choice.logprobs})
