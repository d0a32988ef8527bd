"""`prelayer serve` on a tiny model, through OpenAI's client, against PEFT."""

import base64
import io
import json
import re
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
import torch
from PIL import Image
from support import adapter_path
from support.adapters import saved_adapter
from support.whole_vllm.jobs import as_release, failed_starts
from support.whole_vllm.models import VOCABULARY, Peft, random_rows
from support.whole_vllm.processes import KEY, PATIENCE, Server, apart, serve_flags

ROWS = {"base": 0, "one": 40, "two": 40, "short": 3, "long": 160}
NAMES, TEXT, COUNT = list(ROWS), "A prompt that is longer than a block.", 4
MANY = [f"copy-{i}" for i in range(1000)]  # of "short"
GREEDY = {"temperature": 0, "max_tokens": COUNT}
IDS = {"return_token_ids": True}
MESSAGES, CHAT_TEXT = [{"role": "user", "content": [{"type": "text", "text": TEXT}]}], f"user:{TEXT};"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def peft(qwen2_5, folder):
    return Peft(qwen2_5, {name: (folder / name, ROWS[name]) for name in NAMES[1:]})


@pytest.fixture(scope="module")
def server(qwen2_5, folder, peft):
    shutil.copytree(folder / "short", folder / "changing")
    adapters = [f"{name}={folder / name}" for name in (*NAMES[1:], "changing")]
    adapters += [f"{name}={folder / 'short'}" for name in MANY]
    arguments = [qwen2_5, "--enable-prompt-adapter", "--prompt-adapters", *adapters, "--max-prompt-adapters", "2"]
    options = {"served_model_name": "base", "max_num_seqs": 16, "enable_prompt_tokens_details": True}
    options["enable_scale_out"] = True  # for more routes
    with Server(
        folder / "log", arguments, {"PRELAYER_VLLM": "1", "VLLM_USE_RUST_FRONTEND": "auto"}, **options
    ).running() as server:
        yield server
        assert server.http.get("/health").status_code == 200
        assert "frontend=python mode=forced" in server.log.read_text()


def complete(server, name, prompt=TEXT, extra=IDS, **options):
    return server.client.completions.create(model=name, prompt=prompt, extra_body=extra, **GREEDY | options)


def chat(server, name, messages=MESSAGES, extra=IDS, **options):
    return server.client.chat.completions.create(model=name, messages=messages, extra_body=extra, **GREEDY | options)


def at_once(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def test_the_names_are_listed_without_their_paths(server, folder):
    cards = server.client.models.list().data
    assert [card.id for card in cards] == [*NAMES, "changing", *MANY]
    assert {card.parent for card in cards[1:]} == {"base"}
    assert str(folder) not in server.http.get("/v1/models").text


def test_a_batch_of_adapters_equals_peft_and_shares_no_block_wrongly(server, peft):
    for is_repeat in (False, True):
        for name, reply in zip(NAMES, at_once(lambda name: complete(server, name), NAMES), strict=True):
            usage, length = reply.usage, ROWS[name] + len(TEXT)
            assert (reply.model, reply.choices[0].token_ids) == (name, peft.greedy(name, TEXT, COUNT))
            assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (length, COUNT, length + COUNT)
            assert usage.prompt_tokens_details.cached_tokens == is_repeat * (length // 32 * 32)
    assert len({tuple(peft.greedy(name, TEXT, COUNT)) for name in NAMES}) == len(NAMES)


@pytest.mark.parametrize("call, text", [(complete, TEXT), (chat, CHAT_TEXT)], ids=["completion", "chat"])
def test_a_stream_of_two_choices(server, peft, call, text):
    options = {"n": 2, "temperature": 1, "extra": IDS | {"min_p": 1}, "stream_options": {"include_usage": True}}
    chunks, tokens = list(call(server, "one", stream=True, **options)), [[], []]
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        tokens[choice.index] += getattr(choice, "token_ids", None) or []
    assert tokens == [peft.greedy("one", text, COUNT)] * 2
    assert {chunk.model for chunk in chunks} == {"one"}
    assert (chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens) == (40 + len(text), 2 * COUNT)


def test_chat_with_logprobs(server, peft):
    reply, tokens = chat(server, "two", logprobs=True), peft.greedy("two", CHAT_TEXT, COUNT)
    expected = peft.logprobs("two", peft.tokenizer.encode(CHAT_TEXT) + tokens[:-1])[-COUNT:].amax(1)
    assert (reply.model, reply.choices[0].token_ids) == ("two", tokens)
    assert [x.logprob for x in reply.choices[0].logprobs.content] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_an_echo_has_the_prompt_and_its_logprobs_but_no_virtual_token(server, peft, stream, as_ids):
    ids = peft.tokenizer.encode("Hello")
    reply = complete(server, "short", ids if as_ids else "Hello", None, echo=True, logprobs=1, stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    ids += peft.greedy("short", "Hello", COUNT)
    expected = peft.logprobs("short", ids[:-1]).gather(1, torch.tensor(ids[1:])[:, None]).flatten()
    assert choices[0].text.startswith("Hello")
    assert choices[0].logprobs.tokens[:5] == list("Hello")
    logprobs = [x for choice in choices for x in choice.logprobs.token_logprobs]
    assert logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-4)


def test_virtual_tokens_have_no_prompt_logprobs(server):
    choice = complete(server, "short", "Hi", {"prompt_logprobs": 0}).choices[0]
    assert [entry is None for entry in choice.prompt_logprobs] == [True] * 3 + [False] * 2


def test_several_prompts_and_beam_search(server, peft):
    choices = complete(server, "short", ["Hi", "Ho"]).choices
    assert [choice.token_ids for choice in choices] == [peft.greedy("short", text, COUNT) for text in ("Hi", "Ho")]
    assert complete(server, "short", "Hi", IDS | {"use_beam_search": True}).choices[0].token_ids == choices[0].token_ids


@pytest.mark.parametrize("text, first", [("Hello", 0), ("Hello!", 1)])
def test_a_repetition_penalty_does_not_take_virtual_tokens_for_token_0(server, peft, text, first):
    ids, bias = peft.tokenizer.encode(text), {0: 100.0, 1: 75.0}
    settings = {"repetition_penalty": 2.0, "sequence_bias": {(token,): value for token, value in bias.items()}}
    tokens = peft.models["short"].generate(input_ids=torch.tensor([ids]), max_new_tokens=COUNT, **settings)[0, -COUNT:]
    reply = complete(server, "short", text, IDS | {"repetition_penalty": 2.0}, logit_bias=bias)
    assert reply.choices[0].token_ids == tokens.tolist()
    assert tokens[0] == first


def test_virtual_tokens_count_toward_the_length(server):
    text = "x" * (256 - 160 - COUNT)
    assert complete(server, "long", text).usage.total_tokens == 256
    assert chat(server, "long", [{"role": "user", "content": text[6:]}], max_tokens=None).usage.total_tokens == 256
    with pytest.raises(openai.BadRequestError, match="160 virtual tokens, 93 of the prompt and 4 new ones.*256"):
        complete(server, "long", text + "x", stream=True)


def test_a_picture_is_refused_for_a_soft_prompt_and_served_for_the_model(server):
    Image.new("RGB", (56, 56), "red").save(file := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    for part in {"type": "image_url", "image_url": {"url": url}}, {"image_url": url}:
        messages = [{"role": "user", "content": [part]}]
        with pytest.raises(openai.BadRequestError, match="'one' is a soft prompt, which takes text"):
            chat(server, "one", messages)
        assert chat(server, "base", messages).usage.prompt_tokens == len("user:;") + 2 + 4


def test_every_other_route_refuses_the_name(server):
    """A route that vLLM gains fails this until it has a body here."""
    messages, most = [{"role": "user", "content": "Hi"}], {"max_tokens": 1}
    generated = {"choices": [{"index": 0, "token_ids": [5]}]}
    bodies = {
        "/invocations": {"prompt": "Hi", **most},
        "/tokenize": {"prompt": "Hi"},
        "/detokenize": {"tokens": [5]},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
        "/v1/messages": {"messages": messages, **most},
        "/v1/messages/count_tokens": {"messages": messages},
        "/v1/chat/completions/batch": {"messages": [messages], **most},
        "/generative_scoring": {"query": "Hi", "items": ["a"], "label_token_ids": [5]},
        "/v1/systemone": {"state": "Hi", "questions": {"q": {"type": "noul", "instructions": "Is it?"}}},
        "/v1/decisions": {"input": "Hi", "questions": [{"type": "predicate", "instructions": "Is it?"}]},
        "/inference/v1/generate": {"token_ids": [5], "sampling_params": most},
        "/v1/completions/render": {"prompt": "Hi"},
        "/v1/chat/completions/render": {"messages": messages},
        "/v1/messages/render": {"messages": messages, **most},
        "/v1/responses/render": {"input": "Hi"},
        "/v1/completions/derender": {"generate_responses": [generated]},
        "/v1/chat/completions/derender": {"generate_response": generated},
    }
    paths = {path for path, methods in server.http.get("/openapi.json").json()["paths"].items() if "post" in methods}
    without_model = {"/ping", "/v1/responses/{response_id}/cancel", "/inference/v1/abort_requests"}
    without_model |= {"/scale_elastic_ep", "/is_scaling_elastic_ep"}
    assert paths - without_model == {*bodies, "/v1/completions", "/v1/chat/completions"}
    replies = {path: server.http.post(path, json={"model": "one", **body}) for path, body in bodies.items()}
    assert [replies.pop(path).status_code for path in ("/v1/systemone", "/v1/decisions")] == [501] * 2  # for any name
    refused = {path for path, x in replies.items() if x.status_code == 400 and "'one' is a soft prompt" in x.text}
    assert {path: (x.status_code, x.text) for path, x in replies.items() if path not in refused} == {}


def test_the_key_guards_the_names(server):
    with httpx.Client(base_url=server.url, timeout=PATIENCE, trust_env=False) as stranger:
        body = {"model": "one", "prompt": "Hi", "messages": MESSAGES}
        statuses = [stranger.post(path, json=body).status_code for path in ("/v1/completions", "/v1/chat/completions")]
        assert [*statuses, stranger.get("/v1/models").status_code] == [401] * 3
        # vLLM leaves this route open, and takes its model from a header.
        body, header = {"prompt": "Hi", "max_tokens": 1}, {"X-Amzn-SageMaker-Adapter-Identifier": "one"}
        assert "'one' is a soft prompt" in stranger.post("/invocations", json=body, headers=header).text
        assert stranger.post("/invocations", json=body).json()["model"] == "base"


def test_a_client_can_neither_name_a_path_nor_send_tensors(server, folder):
    with pytest.raises(openai.NotFoundError):
        complete(server, str(folder / "one"))
    torch.save(random_rows(2), file := io.BytesIO())
    data = base64.b64encode(file.getvalue()).decode()
    for name in ("base", "one"):
        with pytest.raises(openai.BadRequestError, match="enable-prompt-embeds"):
            complete(server, name, None, {"prompt_embeds": data})
        with pytest.raises(openai.BadRequestError, match="enable-prompt-embeds|takes text"):
            chat(server, name, [{"role": "user", "content": [{"type": "prompt_embeds", "data": data}]}])
        with pytest.raises(openai.BadRequestError, match="reserves"):
            complete(server, name, "<prompt_embeds>")


def test_an_adapter_that_changed_on_disk_fails_alone(server, peft, folder):
    shutil.rmtree(folder / "changing")
    shutil.move(saved_adapter(folder, 1, random_rows(3, 99)).prompt_adapter_local_path, folder / "changing")
    with pytest.raises(openai.InternalServerError, match="'changing' cannot be loaded") as caught:
        complete(server, "changing")
    assert str(folder) not in caught.value.message
    assert "has changed since the server started" in server.log.read_text()
    assert complete(server, MANY[-1]).choices[0].token_ids == peft.greedy("short", TEXT, COUNT)


def hang_up(server, name, after_reply):
    body = json.dumps({"model": name, "prompt": TEXT, "max_tokens": 50, "stream": after_reply})
    head = f"Host: test\r\nAuthorization: Bearer {KEY}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), PATIENCE) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        if after_reply:
            with connection.makefile("rb") as reply:
                assert any(line.startswith(b"data:") for line in reply)


def wait_until_idle(server):
    deadline = time.monotonic() + PATIENCE
    busy = re.compile(r"^vllm:num_requests_(running|waiting)\{.*\} (?!0\.0$)", re.MULTILINE)
    while busy.search(server.http.get("/metrics").text):
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_64_clients_of_which_some_are_bad_and_some_hang_up(server, peft):
    expected = {name: peft.greedy(name, TEXT, 2) for name in NAMES}
    bad = [[5, VOCABULARY], [10**12], [-1], "", "x" * 300, [[]], "<prompt_embeds>"]

    def client(number):
        name = NAMES[number % len(NAMES)]
        if number % 4 == 0:
            with pytest.raises(openai.BadRequestError):
                complete(server, name, bad[number % len(bad)])
        elif number % 4 == 1:
            hang_up(server, name, number % 8 == 1)
        else:
            asked = MANY[number] if name == "short" else name
            reply = complete(server, asked, max_tokens=2)
            assert (reply.model, reply.choices[0].token_ids) == (asked, expected[name])

    leader, resident = psutil.Process(server.process.pid), []
    for first in range(0, 4 * 64, 64):
        at_once(client, range(first, first + 64))
        wait_until_idle(server)
        resident.append([process.memory_info().rss / 2**20 for process in (leader, *leader.children(recursive=True))])
    print("MiB of each process after each round:", resident)
    assert max(after - before for before, after in zip(resident[1], resident[-1], strict=True)) < 16


def test_a_bad_adapter_stops_the_start_by_name(qwen2_5, folder, peft, tmp_path):
    huge = saved_adapter(tmp_path, 1, 1e6 * random_rows(2)).prompt_adapter_local_path
    good = f"bad={folder / 'long'}"
    cases = {
        "no such adapter folder": [f"bad={tmp_path / 'nothing'}"],
        "LORA": [f"bad={adapter_path('lora')}"],
        "task_id": [f"bad={adapter_path('multitask')}"],
        "width 576, but the model's have 128": [f"bad={adapter_path('capitals')}"],
        "float16 must be finite": [f"bad={huge}", "--dtype", "float16"],
        "160 virtual tokens, but --max-prompt-adapter-token is 159": [good, "--max-prompt-adapter-token", "159"],
        "no room in --max-model-len 161": [good, "--max-model-len", "161"],
        "another adapter has that name": [good, good],
        "the model or another": [good, "--served-model-name", "bad"],
    }
    start = [qwen2_5, *serve_flags(), "--prompt-adapters", f"fine={folder / 'one'}"]
    commands = [start + more for more in (*cases.values(), ["--grpc"], ["--grpc-port", "1"])]
    *results, grpc, grpc_port = apart({}, as_release, "0.36.1", failed_starts, commands)
    (rust,) = apart({"VLLM_USE_RUST_FRONTEND": "1"}, failed_starts, [start])
    for words, (status, line) in zip(cases, results, strict=True):
        assert status == 1
        assert re.match(f"prelayer: error: prompt adapter 'bad': .*{words}", line)
    for name, (_, line) in {"--grpc": grpc, "--grpc-port": grpc_port, "VLLM_USE_RUST_FRONTEND": rust}.items():
        assert f"{name} cannot go with --prompt-adapters" in line
