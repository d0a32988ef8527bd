"""The form of an answer: ours, OpenAI's for a line of a batch file, or text for a person."""

import textwrap
import time
from typing import Any, NamedTuple

from prelayer._text import one_line, printable
from prelayer.cli.generate.fields import CHAT_URL, Heading
from prelayer.integrations.serving import Result

BATCH_ID = "batch_req_"


class Answer(NamedTuple):
    ordinal: int  # of the request, from 1
    key: str  # stands for the line and for the settings that bear on its answer
    heading: Heading
    result: Result
    text: str

    def record(self, model: str, with_key: bool) -> dict[str, Any]:
        heading, result = self.heading, self.result
        if heading.batch_url:
            return self._batch_record(model)
        record: dict[str, Any] = {"key": self.key} if with_key else {}
        record |= {"line": heading.line, "id": heading.id}
        if result.error is not None:
            return record | {"error": result.error}
        counts = {"finish_reason": result.finish_reason, "prompt_tokens": result.prompt_tokens}
        return record | {"token_ids": result.token_ids, "text": self.text} | counts

    def for_person(self) -> str:
        name = self.ordinal if self.heading.id is None else self.heading.id
        text = self.text if self.result.error is None else "(failed)"
        return one_line(f"[{name}] {self.heading.label}") + "\n" + printable(textwrap.indent(text, "    "))

    def _batch_record(self, model: str) -> dict[str, Any]:
        result, record = self.result, {"id": BATCH_ID + self.key, "custom_id": self.heading.id}
        if result.error is not None:
            return record | {"response": None, "error": {"code": "invalid_request", "message": result.error}}
        is_chat = self.heading.batch_url == CHAT_URL
        content = {"message": {"role": "assistant", "content": self.text}} if is_chat else {"text": self.text}
        counts = result.prompt_tokens, len(result.token_ids)
        body = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{self.key}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": result.finish_reason}],
            "usage": {"prompt_tokens": counts[0], "completion_tokens": counts[1], "total_tokens": sum(counts)},
        }
        return record | {"response": {"status_code": 200, "request_id": self.key, "body": body}, "error": None}
