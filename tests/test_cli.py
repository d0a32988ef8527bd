"""The command line, with the real default model."""

import json

import pytest
import torch
from prelayer.cli import main
from prelayer.cli.generate import DEFAULT_MODEL
from prelayer.cli.requests_file import read_requests
from safetensors.torch import save_file
from support import FIXTURES, adapter_path
from transformers import AutoModelForCausalLM

EXPECTED = json.loads((FIXTURES / "adapters" / "expected.json").read_text())
EXACT = ["--dtype", "float32", "--max-new-tokens", "12", "--ignore-eos", "--json"]


def serve(tmp_path, capsys, lines, *flags):
    path = tmp_path / "requests.jsonl"
    path.write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines))
    status = main(["generate", "--requests", str(path), *EXACT, *flags])
    return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.weights
@pytest.mark.parametrize(
    "flags, step",
    [
        (["--max-adapters", "2", "--no-compile"], 1),
        pytest.param(["--max-batch-tokens", "16"], 16, marks=pytest.mark.compiles),
    ],
    ids=["every case", "compiled, in chunks"],
)
def test_generate_answers_as_transformers_and_peft_do(tmp_path, capsys, flags, step):
    cases = [case for case in EXPECTED if case["adapter"] not in ("lora", "prefix-tuning")]
    assert len(cases) == 44
    cases = sorted(cases[::step], key=lambda case: case["prompt"] != EXPECTED[0]["prompt"])
    lines = [
        {
            "prompt": c["prompt"],
            "adapter": c["adapter"] and str(adapter_path(c["adapter"])),
            "task_id": c.get("task_id"),
        }
        for c in cases
    ]
    table = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL).get_input_embeddings().weight.detach()
    save_file({"rows": table[cases[0]["prompt_token_ids"]]}, tmp_path / "question.safetensors")
    lines += [
        {"prompt_embeds": "question.safetensors"},
        {"prompt_token_ids": cases[0]["prompt_token_ids"]},
    ]
    status, answers = serve(tmp_path, capsys, lines, *flags)
    assert status == 0
    assert [answer["token_ids"] for answer in answers] == [case["token_ids"] for case in [*cases, cases[0], cases[0]]]
    assert answers[0]["text"].startswith("The capital of France is Paris.")


@pytest.mark.weights
def test_a_bad_request_fails_alone(tmp_path, capsys):
    save_file({"rows": torch.ones(3, 7)}, tmp_path / "narrow.safetensors")
    bad = {
        "not valid JSON": "{",
        "LORA": {"prompt": "a", "adapter": str(adapter_path("lora"))},
        "nowhere": {"prompt": "a", "adapter": "nowhere"},
        "[3, 7]": {"prompt_embeds": "narrow.safetensors"},
        "49152": {"prompt_token_ids": [49152]},
        "empty": {"prompt": ""},
        "cannot be tokenized": {"prompt": "\ud800"},
    }
    chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    status, (*failed, chatted, plain) = serve(
        tmp_path, capsys, [*bad.values(), chat, {"prompt": "The"}], "--no-compile"
    )
    assert status == 1
    for number, (words, answer) in enumerate(zip(bad, failed, strict=True), start=1):
        assert f"line {number}: " in answer["error"]
        assert words in answer["error"]
    assert "Paris" in chatted["text"]
    assert plain["token_ids"] == EXPECTED[2]["token_ids"]


@pytest.mark.weights
def test_the_built_in_example(capsys):
    assert main(["generate", "--no-compile", *EXACT]) == 0
    captured = capsys.readouterr()
    first = {case["adapter"]: case["token_ids"] for case in EXPECTED if case["prompt"] == EXPECTED[0]["prompt"]}
    answers = [json.loads(line)["token_ids"] for line in captured.out.splitlines()]
    assert answers == [first[None], first["capitals"], first["sentiment"], first[None]]
    assert "48/48" in captured.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_requests_as_people_save_them(tmp_path, encoding, newline):
    path = tmp_path / "requests.jsonl"
    path.write_text('\n{"prompt": "é\u2028"}\n  \n{"prompt": "b", "adapter": null}', encoding=encoding, newline=newline)
    lines = read_requests(path)
    assert [line.fields for line in lines] == [{"prompt": "é\u2028"}, {"prompt": "b"}]
    assert lines[1].source == "requests.jsonl, line 4"


@pytest.mark.parametrize(
    "line, words",
    [
        ("[1]", "JSON object"),
        ("[" * 100_000, "not valid JSON"),
        ("{}", "exactly one of"),
        ('{"prompt": "a", "prompt_embeds": "b"}', "got prompt and prompt_embeds"),
        ('{"prompt": "a", "adaptor": "b"}', "unknown field 'adaptor'"),
        ('{"prompt_embeds": ""}', "prompt_embeds must name a file, got ''"),
        ('{"prompt": 5}', "prompt must be a string, got 5"),
        ('{"prompt": "a", "task_id": 1}', "task_id is 1"),
        ('{"messages": ["hi"]}', "messages[0]"),
    ],
    ids=lambda text: text[:30],
)
def test_malformed_lines(tmp_path, line, words):
    (tmp_path / "requests.jsonl").write_text(line)
    assert words in read_requests(tmp_path / "requests.jsonl")[0].error


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--requests", "nowhere.jsonl"], "nowhere.jsonl: No such file"),
        (["--device", "gpu"], "device must name a CPU or CUDA device, got 'gpu'"),
        (["--model", str(FIXTURES)], "--model"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(capsys, flags, words):
    assert main(["generate", *flags]) == 1
    captured = capsys.readouterr()
    assert words in captured.err
    assert not captured.out


def test_info(capsys):
    assert main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["torch"] == torch.__version__
    assert facts["backend"] == ("cuda" if torch.cuda.is_available() else "cpu")
