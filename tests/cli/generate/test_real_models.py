"""The command line, with real models."""

import json
import re
import runpy
import shutil

import jsonschema
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from prelayer import load_soft_prompt
from prelayer.cli import main
from prelayer.cli.generate import DEFAULT_MODEL
from safetensors.torch import save_file
from support import FIXTURES, ROOT, adapter_path
from support.generation import alone, request_of
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

EXPECTED = json.loads((FIXTURES / "adapters" / "expected.json").read_text())
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DOCLING = "ibm-granite/granite-docling-258M"
DEMO = ROOT / "examples" / "demo"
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
    folder = shutil.copytree(DEMO, tmp_path / "demo")
    runpy.run_path(str(folder / "pictures.py"), run_name="__main__")
    flags = ["--model", SMOLVLM, "--dtype", "float32", "--max-batch-tokens", "50", "--json"]
    assert main(["generate", "--requests", str(folder / "requests.jsonl"), *flags]) == 0
    answers = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    right = ["The circle is red.", "Rouge.", "A triangle.", "The square is green.", "The capital of France is Paris."]
    *plain, receipt = answers
    assert [answer["text"].strip() for answer in plain] == right
    assert json.loads(receipt["text"]) == {"shop": "Corner Bakery", "date": "2024-03-15", "total": 12.75}
    assert {answer["finish_reason"] for answer in answers} == {"stop"}

    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    monkeypatch.chdir(folder)
    *lines, _ = (folder / "requests.jsonl").read_text().splitlines()  # model.generate knows no schema
    for line, answer in zip(lines, plain, strict=True):
        request = json.loads(line)
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
        inputs = processor.apply_chat_template(
            request["messages"], processor_kwargs={"do_image_splitting": False}, **options
        )
        del inputs["attention_mask"]
        rows = load_soft_prompt("french") if "adapter" in request else None
        assert alone(model, request_of(inputs, soft_prompt=rows), len(answer["token_ids"])) == answer["token_ids"]


def ask_of_images(capsys, model, folder, prompt, **fields):
    defaults = json.dumps({"mm_processor_kwargs": {"do_image_splitting": False}, **fields})
    flags = ["--model", model, "--dtype", "float32", "--defaults", defaults, "--json"]
    assert main(["generate", "--images", str(folder), "--prompt", prompt, *flags]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.weights
def test_smolvlm_fills_a_schema_from_receipts(tmp_path, capsys):
    receipts = [
        {"shop": "Green Market", "date": "2023-11-02", "total": 48.2},
        {"shop": "City Books", "date": "2025-07-29", "total": 7.99},
        {"shop": "Harbor Cafe", "date": "2022-01-18", "total": 103.45},
    ]
    draw_receipt = runpy.run_path(str(DEMO / "pictures.py"))["draw_receipt"]
    for number, receipt in enumerate(receipts):
        draw_receipt(**receipt).save(tmp_path / f"{number}.png")
    request = json.loads((DEMO / "requests.jsonl").read_text().splitlines()[-1])
    question, response_format = request["messages"][0]["content"][-1]["text"], request["response_format"]
    answers = ask_of_images(capsys, SMOLVLM, tmp_path, question, response_format=response_format, max_tokens=64)
    filled = [json.loads(answer["text"]) for answer in answers]
    for fields in filled:
        jsonschema.validate(fields, response_format["json_schema"]["schema"], format_checker=jsonschema.FormatChecker())
    assert [fields | {"shop": fields["shop"].title()} for fields in filled] == receipts  # it may change the case


@pytest.mark.weights
def test_a_document_model_keeps_its_tags(tmp_path, capsys):
    page = Image.new("RGB", (512, 512), "white")
    pen = ImageDraw.Draw(page)
    pen.text((40, 40), "Annual Report", fill="black", font=ImageFont.load_default(32))
    pen.text((40, 110), "Sales rose in every region this year.", fill="black", font=ImageFont.load_default(20))
    page.save(tmp_path / "page.png")
    (answer,) = ask_of_images(capsys, DOCLING, tmp_path, "Convert this page to docling.", max_tokens=26)
    assert re.match(r"<doctag><(\w+)>(<loc_\d+>){4}Annual Report</\1>", answer["text"])
    tokenizer = AutoTokenizer.from_pretrained(DOCLING)
    assert answer["text"] == tokenizer.decode(answer["token_ids"])
    assert "<doctag>" not in tokenizer.decode(answer["token_ids"], skip_special_tokens=True)
