"""The installed vLLM is the one that we name, and the batch job works beside it."""

import importlib.metadata
import json
from pathlib import Path

import pytest
import torch
import transformers
import vllm
from packaging.requirements import Requirement
from PIL import Image
from prelayer.cli import main
from prelayer.integrations.compatibility import differences
from prelayer.integrations.vllm import internals
from support import ROOT

from benchmarks import peers


def test_the_tested_release_has_every_name():
    assert vllm.__version__ == internals.TESTED == peers.VLLM
    needs = internals.CHECKS + internals.STATES + internals.ROTARY + internals.SERVER
    assert differences(Path(vllm.__file__).parents[1], needs) == ()


def test_both_extras_and_vllm_admit_the_installed_versions():
    extras = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    ours = [Requirement(line) for name in ("generate", "vllm") for line in extras["optional-dependencies"][name]]
    theirs = [each for each in map(Requirement, importlib.metadata.requires("vllm")) if each.marker is None]
    shared = [each for each in theirs if each.name in {own.name for own in ours}]
    assert "transformers" in {each.name for each in shared}
    assert [each for each in ours + shared if importlib.metadata.version(each.name) not in each.specifier] == []


def test_an_image_job_gives_the_tokens_of_model_generate(qwen2_5, tmp_path, capsys):
    Image.radial_gradient("L").convert("RGB").resize((84, 56)).save(path := tmp_path / "image.png")
    content = [{"type": "image", "path": str(path)}, {"type": "text", "text": "What is it?"}]
    messages = [{"role": "user", "content": content}]
    (requests := tmp_path / "requests.jsonl").write_text(json.dumps({"messages": messages, "max_tokens": 6}))
    assert main(["generate", "--model", qwen2_5, "--requests", str(requests), "--ignore-eos", "--json"]) == 0

    content[0] = {"type": "image", "image": Image.open(path)}  # torchvision's decoders are left out here
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    inputs = transformers.AutoProcessor.from_pretrained(qwen2_5).apply_chat_template(messages, **options)
    model = transformers.AutoModelForImageTextToText.from_pretrained(qwen2_5, dtype=torch.float32)
    expected = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, -6:].tolist()
    assert inputs["image_grid_thw"].tolist() == [[1, 4, 6]]
    assert json.loads(capsys.readouterr().out)["token_ids"] == expected
