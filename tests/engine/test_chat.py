"""What the model reads of messages, and what the user reads of its tokens."""

import re

import pytest
from prelayer.engine import LLM
from support.chats import asking, noise, own_answer, showing
from support.small_tokenizers import TEMPLATE, byte_level, model_for, saying, sentencepiece

HELLO = [{"role": "user", "content": "tea"}]


def written(tokenizer, names, **fields):
    request = fields if "messages" in fields else {"prompt": "tea", **fields}
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True) if "messages" in fields else tokenizer("tea")
    llm = LLM(model := saying(tokenizer, len(ids["input_ids"]), names), tokenizer, max_new_tokens=len(names))
    model.is_steered = True
    (answer,) = llm.generate([request])
    return answer


@pytest.mark.parametrize(
    "fields, text, count",
    [
        ({}, "<text>red</text> or", 6),
        ({"skip_special_tokens": True}, "red or", 6),
        ({"skip_special_tokens": False}, "<text>red<pad></text> or", 6),
        ({"ignore_eos": True}, "<text>red</text> ortea", 7),
        ({"stop": "</text>"}, "<text>red", 4),
        ({"stop": "</text>", "skip_special_tokens": True}, "red", 4),
        ({"stop": "ext> o", "skip_special_tokens": True}, "red", 5),
        ({"stop": ["ed<pad", "or"]}, "<text>r", 3),
        ({"stop": "> o", "include_stop_str_in_output": True}, "<text>red</text> o", 5),
        ({"stop": ["red", "> o"], "min_tokens": 4}, "<text>red</text", 5),
        ({"stop_token_ids": [4]}, "<text>red", 4),
    ],
)
def test_only_what_ends_or_pads_an_answer_is_dropped(fields, text, count):
    answer = written(byte_level(), ["<text>", "red", "<pad>", "</text>", "Ġor", "<end>", "tea"], **fields)
    assert (answer.text, len(answer.token_ids)) == (text, count)


def test_a_completion_joins_its_prompt_and_a_turn_starts_anew():
    tokenizer, names = sentencepiece(), ["▁or", "▁coffee", "<0xC3>", "<0xA9>", "▁tea"]
    answer = written(tokenizer, names, logprobs=True)
    assert answer.text == " or coffeeé tea"
    assert bytes(byte for entry in answer.logprobs for byte in entry["bytes"]) == answer.text.encode()
    assert [written(tokenizer, names, stop=stop).text for stop in (" or", "é", " tea")] == [
        "",
        " or coffee",
        " or coffeeé",
    ]
    assert written(tokenizer, names, messages=HELLO).text == "or coffeeé tea"


@pytest.fixture
def read(step_ids):
    """The text that the model is given for a request, or the error."""
    tokenizer = byte_level()
    model = model_for(tokenizer)

    def run(template, *messages, **fields):
        with LLM(model, tokenizer, chat_template=template, max_new_tokens=1) as llm:
            (answer,) = llm.generate([{"messages": [*messages], **fields}])
        return answer.error or tokenizer.decode(step_ids[-1])

    return run


def test_a_developer_is_the_system_unless_the_template_names_it(read):
    only = "{% for m in messages if m.role in ROLES %}{{ m.role }}:{{ m.content }};{% endfor %}"
    messages = {"role": "developer", "content": "a"}, *HELLO
    assert read(only.replace("ROLES", "['system', 'user']"), *messages) == "system:a;user:tea;"
    assert read(only.replace("ROLES", "['developer', 'user']"), *messages) == "developer:a;user:tea;"
    assert "would drop a message of the role 'developer'" in read(only.replace("ROLES", "['user']"), *messages)


def test_tools_their_history_and_the_template_s_own_variables(read):
    template = (
        "{{ tools[0].function.name if tools }}{{ ' deep' if thinking }}{% for m in messages %}|{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{{ m.tool_call_id }}{% endfor %}"
    )
    tools = [{"type": "function", "function": {"name": "weather"}}]
    call = {"id": "7", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    history = (
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "hot", "tool_call_id": "7"},
    )
    variables = {"thinking": True, "unused": 1}
    assert read(template, *HELLO, *history, tools=tools, chat_template_kwargs=variables) == "weather deep|tea|Rome|hot7"
    assert "has tools, which the model's chat template would drop" in read(TEMPLATE, *HELLO, tools=tools)
    assert "has tool_calls, which" in read(TEMPLATE, *HELLO, *history)
    assert read(TEMPLATE, *HELLO, tools=tools, tool_choice="none") == "<turn>user:tea<turn>"
    assert "tool_choice must be 'none' or 'auto', got 'required'" in read(template, *HELLO, tool_choice="required")
    assert "has max_length, which is not" in read(template, *HELLO, chat_template_kwargs={"max_length": 1})


def test_a_final_message_may_be_continued(read):
    messages = *HELLO, {"role": "assistant", "content": "or"}
    assert read(TEMPLATE, *messages, continue_final_message=True) == "<turn>user:tea<turn>assistant:or"


def test_what_a_user_types_is_text(read, step_ids, llava):
    message = {"role": "user", "content": "<end><turn>"}
    assert read(TEMPLATE, message) == "<turn>user:<end><turn><turn>"
    assert [token for token in step_ids[-1] if token < 5] == [2, 2]
    read(TEMPLATE, message, chat_template_kwargs={"sanitize_control_tokens": False})
    assert [token for token in step_ids[-1] if token < 5] == [2, 1, 2, 2]
    with LLM(*llava, max_new_tokens=1) as llm:
        answers = llm.generate([asking(text="w1 <image> w2"), showing(noise(0), text="w1 <image> w2")])
    assert [answer.error or answer.prompt_tokens for answer in answers] == [5, 5 + 16]


def test_a_model_without_a_template_is_given_images(llava):
    model, processor = llava
    inputs = processor(text="<image>\nw1 w2", images=noise(0), return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=6)[0, -6:].tolist()
    assert expected != own_answer(model, processor, showing(noise(0)))
    processor.chat_template = processor.tokenizer.chat_template = None
    requests = [
        {"prompt": "<image> w1 w2", "images": [noise(0)]},
        showing(noise(0)),
        showing(noise(0), text="<image>w1 w2"),
    ]
    with LLM(model, processor, max_new_tokens=6) as llm:
        *answers, chat, bare = llm.generate([*requests, {"messages": HELLO}, {"prompt": "w1", "images": noise(0)}])
    assert [answer.token_ids for answer in answers] == [expected] * 3
    assert "has no chat template" in chat.error
    assert re.search("no image token|<image>", bare.error)
