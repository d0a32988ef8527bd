"""The form of an answer: ours, OpenAI's for a line of a batch file, or text for a person."""

import textwrap
import time
from typing import NamedTuple

from prelayer._text import one_line, printable, shortened
from prelayer.engine import Answer
from prelayer.engine.openai import CHAT_URL
from prelayer.engine.request import Request

BATCH_ID = "batch_req_"


class Origin(NamedTuple):
    """What an answer needs from its line."""

    ordinal: int  # among the requests, from 1
    line: int
    key: str  # stands for the line and for the settings that bear on its answer
    batch_url: str | None = None  # set for a line of a batch file
    label: str = "unread"


def label_of(request: Request) -> str:
    words = ["embeddings"] if request.prompt_embeds is not None else []
    words += [f"adapter {shortened(request.adapter)}"] if request.adapter else []
    for part in request.media:
        words.append(part.type if str(part.value).startswith("data:") else f"{part.type} {shortened(part.value, 200)}")
    return ", ".join(words) or "plain"


def for_person(origin: Origin, answer: Answer) -> str:
    name = origin.ordinal if answer.id is None else answer.id
    text = answer.text if answer.error is None else "(failed)"
    return one_line(f"[{name}] {origin.label}") + "\n" + printable(textwrap.indent(text, "    "))


def record_of(origin: Origin, answer: Answer, model: str, with_key: bool) -> dict[str, object]:
    if origin.batch_url:
        return {"id": BATCH_ID + origin.key, "custom_id": answer.id} | _batch_outcome(origin, answer, model)
    record: dict[str, object] = {"key": origin.key} if with_key else {}
    record |= {"line": origin.line, "id": answer.id} | (
        {} if answer.metadata is None else {"metadata": answer.metadata}
    )
    fields = ("token_ids", "text", "finish_reason", "prompt_tokens") if answer.error is None else ("error",)
    return record | {name: getattr(answer, name) for name in fields}


def _batch_outcome(origin: Origin, answer: Answer, model: str) -> dict[str, object]:
    if answer.error is not None:
        return {"response": None, "error": {"code": "invalid_request", "message": answer.error}}
    is_chat = origin.batch_url == CHAT_URL
    content = {"message": {"role": "assistant", "content": answer.text}} if is_chat else {"text": answer.text}
    counts = answer.prompt_tokens, len(answer.token_ids)
    body = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{origin.key}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": answer.finish_reason}],
        "usage": {"prompt_tokens": counts[0], "completion_tokens": counts[1], "total_tokens": sum(counts)},
    }
    return {"response": {"status_code": 200, "request_id": origin.key, "body": body}, "error": None}
