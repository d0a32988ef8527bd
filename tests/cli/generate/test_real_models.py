"""The command line, with real models."""

import json
import runpy
import shutil

import pytest
import torch
from prelayer import load_soft_prompt
from prelayer.cli import main
from prelayer.cli.generate import DEFAULT_MODEL
from safetensors.torch import save_file
from support import FIXTURES, ROOT, adapter_path
from support.generation import alone, request_of
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

EXPECTED = json.loads((FIXTURES / "adapters" / "expected.json").read_text())
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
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
        pytest.param(["--max-batch-tokens", "16", "--compile"], 16, marks=pytest.mark.compiles),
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
def test_the_built_in_example_is_right(capsys):
    assert main(["generate", "--dtype", "float32"]) == 0
    answers = [line.strip() for line in capsys.readouterr().out.splitlines()[1::2]]
    assert answers == ["The capital of France is Paris", "Sentiment: positive", "Sentiment: negative"]


@pytest.mark.weights
def test_the_demo_is_right_and_equals_model_generate(tmp_path, capsys, monkeypatch):
    folder = shutil.copytree(ROOT / "examples" / "demo", tmp_path / "demo")
    runpy.run_path(str(folder / "pictures.py"), run_name="__main__")
    flags = ["--model", SMOLVLM, "--dtype", "float32", "--max-batch-tokens", "50", "--json"]
    assert main(["generate", "--requests", str(folder / "requests.jsonl"), *flags]) == 0
    answers = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    right = ["The circle is red.", "Rouge.", "A triangle.", "The square is green.", "The capital of France is Paris."]
    assert [answer["text"].strip() for answer in answers] == right

    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    monkeypatch.chdir(folder)
    for line, answer in zip((folder / "requests.jsonl").read_text().splitlines(), answers, strict=True):
        request = json.loads(line)
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
        inputs = processor.apply_chat_template(
            request["messages"], processor_kwargs={"do_image_splitting": False}, **options
        )
        del inputs["attention_mask"]
        rows = load_soft_prompt("french") if "adapter" in request else None
        assert alone(model, request_of(inputs, soft_prompt=rows), len(answer["token_ids"])) == answer["token_ids"]
