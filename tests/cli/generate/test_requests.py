"""The requests file and its fields, through the command, on a tiny model."""

import json
import os
import shutil
import struct
import threading
import time

import pytest
import torch
from prelayer.batch import progress
from prelayer.batch.answers import label_of
from prelayer.batch.requests_file import Line, RequestsFile
from prelayer.cli import main
from prelayer.engine.model import loading
from prelayer.engine.request.parser import RequestParser
from safetensors.torch import save_file
from support import FIXTURES
from support.adapters import saved_adapter
from support.chats import asking
from support.fuzzing import MAX_MESSAGE, fuzz, spoilt_json
from transformers import AutoModelForImageTextToText

parse_request = RequestParser().parse
PLAIN = {"prompt": "w1 w2 w3"}


@pytest.fixture(scope="module")
def plain_tokens(tiny_llava):
    model = AutoModelForImageTextToText.from_pretrained(tiny_llava)
    return model.generate(torch.tensor([[7, 8, 9]]), max_new_tokens=12, do_sample=False)[0, 3:].tolist()


def words(tokens):
    return "".join(f" w{token - 6}" for token in tokens)


def lines_of(path):
    with RequestsFile(path) as file:
        return [(line.number, parse_request(line.fields()).model_dump(exclude_defaults=True)) for line in file]


def test_ids_lengths_and_stops(serve, plain_tokens):
    stop = words(plain_tokens[2:4])[2:]
    lines = [
        PLAIN | {"id": "a"},
        PLAIN | {"id": 7, "max_tokens": 2.0},
        PLAIN | {"max_completion_tokens": 12, "max_new_tokens": 12, "temperature": 0, "top_k": -1},
        PLAIN | {"stop": ["never", stop]},
        {"id": "bad", "prompt": 5},
    ]
    status, answers, err = serve(lines)
    common = {"line": 1, "id": "a", "finish_reason": "length", "prompt_tokens": 3}
    assert answers[0] == common | {"token_ids": plain_tokens[:6], "text": words(plain_tokens[:6])}
    assert [(a["id"], a["token_ids"]) for a in answers[1:3]] == [(7, plain_tokens[:2]), (None, plain_tokens)]
    assert (answers[3]["text"], answers[3]["finish_reason"]) == (words(plain_tokens[:2]) + " w", "stop")
    assert answers[3]["token_ids"] == plain_tokens[:4]
    assert answers[4] == {
        "line": 5,
        "id": "bad",
        "error": "requests.jsonl, line 5: prompt must be a valid string, got 5",
    }
    assert status == 1
    counts = "4 answered, 1 failed; 3 cut at their length limit; 12 prompt tokens and 24 new in "
    assert err.splitlines()[-1].startswith(f"Done: {counts}")
    assert err.endswith(" new tokens/s\n")


def test_a_seed_makes_sampling_repeat(serve):
    lines = [PLAIN | {"temperature": 2, "top_p": 0.99, "top_k": 50}] * 2
    first, again, other = ([a["text"] for a in serve(lines, "--seed", seed)[1]] for seed in (0, 0, 1))
    assert first == again
    assert len({*first, *other}) == 4


def test_lines_of_an_openai_batch_file_are_answered_in_its_format(serve, plain_tokens):
    def line(custom_id, url, **body):
        return {"custom_id": custom_id, "method": "POST", "url": f"/v1/{url}", "body": {"model": "any", **body}}

    chat = {"messages": [{"role": "user", "content": "w5"}]}
    lines = [
        line("a", "completions", **PLAIN, max_tokens=3, n=1, stream=False, logit_bias=None),
        line("b", "completions", prompt=[[7, 8, 9]]),
        line("c", "chat/completions", **chat),
        chat,
        line("d", "chat/completions", **chat, echo=True),
        line("e", "embeddings", input="w1"),
        line("f", "chat/completions", **PLAIN),
    ]
    _, (first, second, third, ours, *failed), _ = serve(lines)
    assert list(first) == ["id", "custom_id", "response", "error"]
    assert (first["custom_id"], first["error"], first["response"]["status_code"]) == ("a", None, 200)
    body = first["response"]["body"]
    assert body["choices"] == [
        {"index": 0, "text": words(plain_tokens[:3]), "logprobs": None, "finish_reason": "length"}
    ]
    assert (body["object"], body["usage"]) == (
        "text_completion",
        {"prompt_tokens": 3, "completion_tokens": 3, "total_tokens": 6},
    )
    assert second["response"]["body"]["choices"][0]["text"] == words(plain_tokens[:6])
    assert third["response"]["body"]["object"] == "chat.completion"
    assert third["response"]["body"]["choices"][0]["message"] == {"role": "assistant", "content": ours["text"]}
    assert [(answer["custom_id"], answer["response"]["status_code"]) for answer in failed] == [(c, 400) for c in "def"]
    for answer, expected in zip(failed, ["echo can only be False", "'/v1/embeddings'", "messages go to"], strict=True):
        assert expected in answer["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_requests_as_people_save_them(tmp_path, encoding, newline):
    path = tmp_path / "requests.jsonl"
    text = '\n{"prompt": "é\u2028"}\n  \n\ufeff\n\ufeff{"prompt_token_ids": [1.0, 2], "adapter": null}'
    path.write_text(text, encoding=encoding, newline=newline)
    assert repr(lines_of(path)) == repr([(2, {"prompt": "é\u2028"}), (5, {"prompt_token_ids": [1, 2]})])


def test_an_undecodable_line_fails_alone(serve, tmp_path, plain_tokens):
    (tmp_path / "requests.jsonl").write_bytes(b'{"prompt": "caf\xe9"}\n' + json.dumps(PLAIN).encode())
    _, (bad, good), _ = serve(None)
    assert "line 1: column 16 is not valid text; save the file as UTF-8" in bad["error"]
    assert good["token_ids"] == plain_tokens[:6]


@pytest.mark.parametrize(
    "line, expected",
    [
        ("[1]", "JSON object"),
        ("[" * 100_000, "not valid JSON"),
        ("{}", "exactly one of"),
        ('{"prompt": "a", "prompt_embeds": "b"}', "got prompt and prompt_embeds"),
        ('{"prompt": "a", "adaptor": "b"}', "unknown field 'adaptor'"),
        ('{"prompt": "a", "adapter": ""}', "adapter must name a file, or be left out"),
        ('{"prompt_embeds": ""}', "prompt_embeds must name a file, or be left out, got ''"),
        ('{"prompt": "a", "task_id": 1}', "task_id is 1"),
        ('{"prompt": "a", "max_tokens": 0}', "max_tokens must be greater than or equal to 1, got 0"),
        ('{"prompt": "a", "max_tokens": 1, "max_new_tokens": 2}', "give one length"),
        ('{"prompt": "a", "temperature": "0.5"}', "temperature must be a valid number, got '0.5'"),
        ('{"prompt": "a", "stop": [""]}', "stop must be up to 64 strings"),
        ('{"prompt_token_ids": [1, "2"]}', r"prompt_token_ids\[1\] must be a valid integer, got '2'"),
        ('{"prompt_token_ids": [1.5]}', r"prompt_token_ids\[0\] must be a valid integer, got 1.5"),
        ('{"messages": ["hi"]}', r"messages\[0\]"),
        ('{"messages": [{"role": "User ", "content": "a"}]}', "role is 'User '; write 'user'"),
        (json.dumps(asking({"type": "input_audio"})), r"content\[0\] must be an object whose type is one of"),
        (json.dumps(asking({"type": "image"})), "must have image or url or path"),
        (json.dumps(asking({"type": "video", "video": "a", "fps": 1})), "and no more"),
        (json.dumps(asking({"type": "video", "video": ["a"]})), "must have a URL or a path"),
        ('{"custom_id": "a", "body": {}}', "method is missing"),
    ],
    ids=lambda text: text[-30:],
)
def test_malformed_lines(line, expected):
    with pytest.raises(ValueError, match=expected):
        parse_request(Line(1, line).fields())


def test_spoilt_lines_get_a_short_message():
    samples = [
        {"prompt": "a", "adapter": "tasks", "task_id": 1, "stop": ["b"], "max_tokens": 3},
        asking("a.png", {"type": "image_url", "image_url": {"url": "b"}}, mm_processor_kwargs={}),
        {"prompt_token_ids": [1, 2, 3], "id": 4},
        {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a", "n": 1}},
    ]

    def attempt(rng):
        text = spoilt_json(rng, rng.choice(samples), keys=["adapter", "prompt", "type", "url", "content"])
        request = parse_request(Line(1, text.decode(errors="surrogateescape")).fields())
        assert len(label_of(request)) < MAX_MESSAGE

    fuzz(attempt, 1500, (ValueError,))


@pytest.mark.parametrize("value", [{"prompt": "a"}, [{"prompt": "a"}]])
def test_indented_json_gets_one_message(tmp_path, value):
    (tmp_path / "requests.jsonl").write_text(json.dumps(value, indent=2))
    with pytest.raises(ValueError, match="requests.jsonl.*on one line"):
        RequestsFile(tmp_path / "requests.jsonl")


def test_limits_of_the_file(tmp_path):
    path = tmp_path / "requests.jsonl"
    path.write_text("\n" * (2**20 - 1) + '{"prompt": "a"}\n')
    assert lines_of(path) == [(2**20, {"prompt": "a"})]
    path.write_text("\n" * 2**20 + '{"prompt": "a"}\n')
    with pytest.raises(ValueError, match="more than the limit of 1048576 lines"):
        RequestsFile(path)
    path.write_text(f'{{"prompt": "a"}}\n{{"prompt": "{"a" * 2**27}"}}\n{{"prompt": "b"}}')
    with RequestsFile(path) as file:
        _, long, short = file
    assert short == (3, '{"prompt": "b"}')
    with pytest.raises(ValueError, match="over the limit of 134217728"):
        long.fields()
    os.truncate(path, 2**30 + 1)
    with pytest.raises(ValueError, match="larger than the limit of 1024 MiB"):
        RequestsFile(path)


def test_paths_start_beside_the_file_or_at_home_or_for_a_pipe_where_the_command_runs(serve, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    save_file({"rows": torch.randn(3, 64)}, tmp_path / "rows")
    shutil.copy(tmp_path / "rows", home / "own")
    saved_adapter(home, 1, torch.randn(2, 64))
    monkeypatch.setenv("HOME", str(home))
    lines = [{"prompt_embeds": "rows"}, {"prompt_embeds": "~/own"}, PLAIN | {"adapter": "~/adapter-1"}]
    status, answers, _ = serve([*lines, PLAIN | {"adapter": "./home/../home/adapter-1/"}])
    assert (status, answers[0]["text"], answers[2]["text"]) == (0, answers[1]["text"], answers[3]["text"])

    monkeypatch.chdir(tmp_path)
    read, write = os.pipe()
    threading.Thread(target=lambda: (os.write(write, json.dumps(lines[0]).encode()), os.close(write))).start()
    assert serve(None, "--requests", f"/dev/fd/{read}")[1] == answers[:1]
    os.close(read)


def test_a_huge_embeddings_file_is_refused_by_its_header(serve, tmp_path):
    size = 6 * 2**30
    header = json.dumps({"x": {"dtype": "F32", "shape": [size // 256, 64], "data_offsets": [0, size]}}).encode()
    (tmp_path / "huge").write_bytes(struct.pack("<Q", len(header)) + header)
    os.truncate(tmp_path / "huge", 8 + len(header) + size)
    (tmp_path / "blank").touch()
    os.truncate(tmp_path / "blank", size)
    os.mkfifo(tmp_path / "pipe")
    _, (huge, blank, pipe, good), _ = serve([*({"prompt_embeds": name} for name in ("huge", "blank", "pipe")), PLAIN])
    assert "holds [25165824, 64], but at most 2048 rows of 64 can be used" in huge["error"]
    assert "is not a whole safetensors file" in blank["error"]
    assert "is a pipe or a device" in pipe["error"]
    assert len(good["token_ids"]) == 6


@pytest.mark.parametrize(
    "flags, expected",
    [
        (["--requests", "nowhere.jsonl"], "nowhere.jsonl: No such file"),
        (["--device", "gpu"], "device must name a CPU or CUDA device, got 'gpu'"),
        (["--model", str(FIXTURES)], f"model {FIXTURES} cannot be loaded"),
        (["--requests", str(FIXTURES)], "is a folder; for one of images, give --images"),
        (["--defaults", '{"temprature": 1}'], "--defaults: unknown field 'temprature'; did you mean temperature?"),
        (["--prompt-adapters", "a=./nowhere"], "--prompt-adapters a=./nowhere: nowhere: no such adapter folder"),
        (["--chat-template", "nowhere"], "--chat-template nowhere: No such file"),
        (["--chat-template", os.devnull], f"--chat-template {os.devnull} holds no Jinja template"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(capsys, flags, expected):
    assert main(["generate", *flags]) == 1
    captured = capsys.readouterr()
    assert expected in captured.err
    assert not captured.out


@pytest.mark.parametrize(
    "content, system",
    [("m.content", "m.content"), ("m.content[0].text", "m.content[0].text"), ("m.content[0].text", "m.content")],
    ids=["strings", "lists", "a string from the system alone"],
)
def test_a_template_gets_content_in_the_form_that_it_reads(serve, tmp_path, tiny_llava, content, system):
    folder = shutil.copytree(tiny_llava, tmp_path / "model")
    template = f"{{% for m in messages %}}{{{{ {system} if m.role == 'system' else {content} }}}} {{% endfor %}}"
    (folder / "chat_template.jinja").write_text(template)
    forms = ("w2 w3", [{"type": "text", "text": "w2 w3"}])
    chats = [{"messages": [{"role": "system", "content": "w1"}, {"role": "user", "content": form}]} for form in forms]
    _, answers, _ = serve([PLAIN, *chats], "--model", folder)
    assert [(a["prompt_tokens"], a["token_ids"]) for a in answers[1:]] == [(3, answers[0]["token_ids"])] * 2


def test_a_file_that_changes_under_the_job_stops_it(serve, tmp_path, monkeypatch):
    load = loading.load
    monkeypatch.setattr(loading, "load", lambda *a: ((tmp_path / "requests.jsonl").write_text("{}"), load(*a))[1])
    status, answers, err = serve([PLAIN] * 3)
    assert (status, answers) == (1, [])
    assert "requests.jsonl changed while the job was reading it" in err


@pytest.mark.parametrize(
    "flags, expected",
    [
        (["--images", "scans"], "--images scans needs --prompt TEXT"),
        (["--prompt", "Why?"], "--prompt 'Why?' goes with --images"),
        (["--images", "a", "--requests", "b"], "not allowed with"),
        (["--defaults", "{n: 1}"], "--defaults: '{n: 1}': not valid JSON"),
        (["--prompt-adapters", "a"], "must be NAME=PATH, got 'a'"),
    ],
)
def test_a_bad_flag_gives_status_2(capsys, flags, expected):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", *flags])
    assert expected in capsys.readouterr().err


def test_defaults_adapters_by_name_and_a_template(serve, tmp_path, plain_tokens):
    folder = saved_adapter(tmp_path, 1, torch.randn(2, 64)).prompt_adapter_local_path
    (tmp_path / "template").write_text("{{ messages[0].content[0].text }} w3", encoding="utf-16")
    chat = {"messages": [{"role": "user", "content": "w1 w2"}]}
    lines = [chat, PLAIN | {"max_tokens": 2}, PLAIN | {"model": "mine"}, PLAIN | {"adapter": folder}]
    flags = "--defaults", '{"max_tokens": 4}', "--chat-template", tmp_path / "template"
    _, (templated, own, named, direct), _ = serve(lines, *flags, "--prompt-adapters", f"mine={folder}")
    assert (templated["token_ids"], own["token_ids"]) == (plain_tokens[:4], plain_tokens[:2])
    assert (named["prompt_tokens"], named["token_ids"]) == (5, direct["token_ids"])
    assert "given twice" in serve(None, "--prompt-adapters", f"a={folder}", f"a={folder}")[2]


def test_repeated_errors_are_grouped_and_no_model_is_loaded_for_them(serve, tmp_path):
    lines = [PLAIN | {"colour": i} for i in range(2000)] + [{"prompt": i} for i in range(50)]
    status, answers, err = serve(lines, "--model", tmp_path / "absent")
    assert (status, [answer["line"] for answer in answers]) == (1, [*range(1, 2051)])
    assert answers[1999]["error"] == "requests.jsonl, line 2000: unknown field 'colour'"
    assert [line.removeprefix("prelayer: error: ") for line in err.splitlines()] == [
        "requests.jsonl, line 1: unknown field 'colour'",
        *(f"requests.jsonl, line {2001 + i}: prompt must be a valid string, got {i}" for i in range(3)),
        "1999 more failed like requests.jsonl, line 1",
        "47 more failed like requests.jsonl, line 2001",
        "Done: 0 answered, 2050 failed",
    ]


def test_a_batch_file_s_repeated_and_unreadable_lines_fail_in_its_form(serve):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": PLAIN}
    _, answers, _ = serve(["oops", line, line, json.dumps(line | {"custom_id": "b"})[:-9]])
    outcomes = [(answer["custom_id"], answer["response"]["status_code"]) for answer in answers]
    assert outcomes == [(None, 400), ("a", 200), ("a", 400), ("b", 400)]
    assert answers[2]["error"]["message"] == "requests.jsonl, line 3: custom_id 'a' is repeated: line 2 has it too"
    assert len({answer["id"] for answer in answers}) == 4


def test_a_log_gets_lines_of_progress_while_nothing_is_answered(serve, monkeypatch):
    load = loading.load
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.05)
    monkeypatch.setattr(loading, "load", lambda *a: (time.sleep(0.3), load(*a))[1])
    lines = serve([PLAIN] * 2)[2].splitlines()
    assert "So far: 0 answered, 0 failed, 2 left" in lines
    assert lines[-1].startswith("Done: 2 answered")
