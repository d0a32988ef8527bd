"""Batch files of OpenAI, Azure and vLLM, and their answers as the openai package reads them."""

import base64
import io

import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from prelayer.engine.request.parser import RequestParser
from support.adapters import saved_adapter
from support.chats import asking, noise

CHAT = {"messages": [{"role": "user", "content": "w5"}]}
IDLE = {
    "response_format": {"type": "text"},
    "tools": [],
    "tool_choice": "none",
    "logit_bias": {},
    "service_tier": "auto",
    "best_of": 1,
    "chat_template_kwargs": {},
    "seed": 3,
    "store": True,
    "stream": False,
    "user": "a",
    "modalities": ["text"],
    "parallel_tool_calls": False,
    "echo": False,
    "priority": 0,
    "bad_words": [],
    "logprobs": False,
    "top_logprobs": 0,
    "audio": None,
}


def line(custom_id, url, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "any", **body}}


def bodies(answers):
    assert [answer["error"] for answer in answers] == [None] * len(answers)
    return [answer["response"]["body"] for answer in answers]


def test_each_endpoint_is_answered_in_its_own_type(serve):
    noise(0).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "w1 w2"}]
    include = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "text": {"format": {"type": "text"}}}
    lines = [
        line("a", "/v1/chat/completions", **CHAT, logprobs=True, top_logprobs=2, n=2),
        line("b", "/chat/completions", **CHAT, **IDLE),
        line("c", "/v1/completions", prompt="user w5 assistant", logprobs=2),
        line("d", "/v1/responses", input="w5", max_output_tokens=6, **include),
        line("e", "/v1/chat/completions", **asking({"type": "image_url", "image_url": {"url": url}})),
        line("f", "/v1/responses", input=[{"role": "user", "content": content}], truncation="disabled"),
    ]
    kinds = ChatCompletion, ChatCompletion, Completion, Response, ChatCompletion, Response
    chat, azure, text, response, shown, seen = (
        kind.model_validate(body) for kind, body in zip(kinds, bodies(serve(lines)[1]), strict=True)
    )
    said, entries = chat.choices[0].message.content, chat.choices[0].logprobs.content
    assert [azure.choices[0].message.content, text.choices[0].text, response.output_text] == [said, f" {said}", said]
    assert seen.output_text == shown.choices[0].message.content != said
    assert ([choice.index for choice in chat.choices], chat.usage.completion_tokens) == ([0, 1], 12)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    scores = text.choices[0].logprobs
    assert scores.token_logprobs == pytest.approx([entry.logprob for entry in entries], abs=1e-4)
    assert [list(top) for top in scores.top_logprobs] == [[top.token for top in e.top_logprobs] for e in entries]
    assert [
        f" {said}"[at:][: len(token)] for at, token in zip(scores.text_offset, scores.tokens, strict=True)
    ] == scores.tokens
    assert [entry.token for entry in response.output[0].content[0].logprobs] == scores.tokens


def test_an_error_is_where_both_kinds_of_script_look(serve):
    _, (answer,), _ = serve([line("a", "/v1/chat/completions", **CHAT, web_search_options={})])
    assert (answer["custom_id"], answer["response"]["status_code"], answer["response"]["body"]) == ("a", 400, None)
    assert answer["error"]["message"] == answer["error"]["error"]["message"]
    assert "unknown field 'web_search_options'" in answer["error"]["message"]


def test_model_may_name_a_soft_prompt(serve, tmp_path):
    path = str(saved_adapter(tmp_path, 1, 3 * torch.randn(4, 64)).prompt_adapter_local_path)
    lines = [line(name, "/v1/chat/completions", **CHAT, model=name) for name in ("tuned", "base")]
    _, (*answers, own), _ = serve([*lines, CHAT | {"adapter": path}], "--prompt-adapters", f"tuned={path}")
    tuned, base = (body["choices"][0]["message"]["content"] for body in bodies(answers))
    assert tuned == own["text"] != base


def test_a_response_s_input_means_what_the_same_chat_does():
    schema, parse = {"name": "a", "schema": {"type": "object"}}, RequestParser().parse
    function, arguments = {"name": "f", "parameters": {}}, {"name": "f", "arguments": "{}"}
    items = [
        {
            "type": "message",
            "role": "assistant",
            "id": "m",
            "content": [{"type": "output_text", "text": "b", "annotations": []}],
        },
        {"type": "function_call", "call_id": "1", **arguments},
        {"type": "function_call_output", "call_id": "1", "output": "c"},
    ]
    messages = [
        {"role": "system", "content": "a"},
        {"role": "assistant", "content": "b"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function", "function": arguments}]},
        {"role": "tool", "tool_call_id": "1", "content": "c"},
    ]
    more = {"tools": [{"type": "function", **function}], "text": {"format": {"type": "json_schema", **schema}}}
    same = {"tools": [{"type": "function", "function": function}], "reasoning_effort": "low", "messages": messages}
    assert parse(
        line("a", "/v1/responses", instructions="a", input=items, reasoning={"effort": "low"}, **more)
    ) == parse(
        line("a", "/v1/chat/completions", response_format={"type": "json_schema", "json_schema": schema}, **same)
    )


@pytest.mark.parametrize(
    "url, body, words",
    [
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix can only be '', got 'b'"),
        ("/v1/completions", {"prompt": "a", "best_of": 3}, "best_of can only be 1, got 3"),
        ("/v1/completions", {"prompt": "a", "logprobs": 21}, "logprobs must"),
        ("/v1/completions", {"prompt": "a", "tools": [{}]}, "tools is for the chat template"),
        ("/v1/chat/completions", CHAT | {"modalities": ["audio"]}, "modalities can only be"),
        ("/v1/chat/completions", CHAT | {"truncate_prompt_tokens": 5}, "unknown field 'truncate_prompt_tokens'"),
        ("/v1/chat/completions", CHAT | {"logit_bias": {"a": 1}}, "logit_bias.a must be a valid integer, got 'a'"),
        ("/v1/responses", {"input": "a", "previous_response_id": "b"}, "unknown field 'previous_response_id'"),
        ("/v1/responses", {"input": "a", "tools": [{"type": "web_search"}]}, "got type 'web_search'"),
        ("/v1/responses", {"input": [{"type": "item_reference"}]}, "got type 'item_reference'"),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]},
            "file_id",
        ),
    ],
)
def test_a_field_that_would_change_the_answer_fails_by_name(url, body, words):
    with pytest.raises(ValueError, match=words):
        RequestParser().parse(line("a", url, **body))
