"""Rewrites the body of a request to OpenAI's Responses API as that of a chat completion."""

from typing import Literal

from pydantic import ConfigDict

from prelayer._checks import show
from prelayer.engine.request.fields import Fields, Integer

_LOGPROBS = "message.output_text.logprobs"


class _Text(Fields):
    format: dict[str, object] | None = None
    verbosity: str | None = None


class _Reasoning(Fields):
    effort: str | None = None


class _Body(Fields):
    model_config = ConfigDict(extra="allow")  # the others are a chat completion's

    input: str | list[dict[str, object]]
    instructions: str | None = None
    max_output_tokens: Integer | None = None
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    tools: list[dict[str, object]] = []
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = []


def as_chat_body(fields: dict[str, object]) -> dict[str, object]:
    body = _Body.parse(fields)
    if fields.get("n") not in (None, 1):
        raise ValueError(f"n can only be 1 for a response, got {show(fields['n'])}")
    messages: list[dict[str, object]] = [{"role": "system", "content": body.instructions}] * bool(body.instructions)
    question: dict[str, object] = {"role": "user", "content": body.input}
    for i, item in enumerate([question] if isinstance(body.input, str) else body.input):
        kind = item.get("type") or "message"
        if kind == "message":
            messages.append({"role": item.get("role"), "content": item.get("content")})
        elif kind == "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            if messages and isinstance(calls := messages[-1].get("tool_calls"), list):
                calls.append(call)
            else:
                messages.append({"role": "assistant", "tool_calls": [call]})
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
        else:
            raise ValueError(f"input[{i}] must be a message, a function_call or its output, got type {show(kind)}")
    if others := [tool.get("type") for tool in body.tools if tool.get("type") != "function"]:
        raise ValueError(f"tools can only be functions, got type {show(others[0])}")
    form = body.text.format
    return {
        "messages": messages,
        "max_tokens": body.max_output_tokens,
        "response_format": _nested(form, "json_schema") if form and form.get("type") == "json_schema" else form,
        "verbosity": body.text.verbosity,
        "reasoning_effort": body.reasoning.effort,
        "tools": [_nested(tool, "function") for tool in body.tools] or None,
        "logprobs": _LOGPROBS in body.include or None,
        **(body.model_extra or {}),
    }


def _nested(flat: dict[str, object], kind: str) -> dict[str, object]:
    return {"type": kind, kind: {name: value for name, value in flat.items() if name != "type"}}
