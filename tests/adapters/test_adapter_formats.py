"""What PEFT saves, against what PEFT itself makes of it."""

import datetime
import json
import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import peft
import pytest
import torch
from prelayer import PromptAdapterRequest, load_soft_prompt
from prelayer.engine.inputs.sources import find_adapter
from safetensors.torch import load_file, save_file
from support import ROOT, adapter_path
from support.adapters import random_model, saved_adapter
from transformers import T5Config, T5ForConditionalGeneration

CAUSAL = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4}
CONFIGS = {
    "prompt tuning": lambda: peft.PromptTuningConfig(**CAUSAL),
    "p-tuning": lambda: peft.PromptEncoderConfig(**CAUSAL, encoder_hidden_size=16),
    "p-tuning, LSTM": lambda: peft.PromptEncoderConfig(
        **CAUSAL, encoder_hidden_size=16, encoder_reparameterization_type="LSTM"
    ),
    "CPT": lambda: peft.CPTConfig(task_type="CAUSAL_LM", cpt_token_ids=[3, 1, 4, 1]),
    "multitask": lambda: peft.MultitaskPromptTuningConfig(**CAUSAL, num_tasks=3, num_ranks=2),
}


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
@pytest.mark.parametrize("kind", CONFIGS)
@torch.no_grad()
def test_rows_are_those_that_peft_feeds_the_model(tmp_path, kind, safe):
    tuned = peft.get_peft_model(random_model("cpu"), CONFIGS[kind](), adapter_name="named").eval()
    for parameter in tuned.prompt_encoder.parameters():
        if parameter.requires_grad:
            parameter.add_(0.01 * torch.randn_like(parameter))
    tuned.save_pretrained(tmp_path, safe_serialization=safe)
    for task in (0, 2) if kind == "multitask" else (None,):
        expected = tuned.get_prompt(1, None if task is None else torch.tensor([task]))[0]
        rows = load_soft_prompt(tmp_path, task)
        assert not rows.requires_grad
        torch.testing.assert_close(rows, expected, rtol=1e-6, atol=1e-9)


@torch.no_grad()
def test_an_encoder_decoder_adapter_gives_the_rows_of_the_encoder(tmp_path):
    model = T5ForConditionalGeneration(T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2))
    tuned = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=3))
    tuned.save_pretrained(tmp_path)
    seen = []
    model.encoder.register_forward_pre_hook(lambda _, a, k: seen.append(k["inputs_embeds"]), with_kwargs=True)
    tuned(input_ids=torch.tensor([[5]]), decoder_input_ids=torch.tensor([[0]]))
    assert torch.equal(load_soft_prompt(tmp_path), seen[0][0, :-1])


def test_neither_peft_nor_transformers_is_imported():
    code = (
        "import sys, prelayer; prelayer.block_keys([0] * 6, 2, [(0, prelayer.load_soft_prompt(sys.argv[1]))]);"
        "print({'peft', 'transformers', 'huggingface_hub'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code, adapter_path("bin")], capture_output=True, text=True)
    assert done.stdout == "set()\n", done.stderr


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.float8_e4m3fn], ids=str)
def test_any_float_dtype(tmp_path, dtype):
    rows = torch.randn(3, 8).to(dtype)
    loaded = load_soft_prompt(saved_adapter(tmp_path, 1, rows).prompt_adapter_local_path)
    assert (loaded.dtype, loaded.tolist()) == (dtype, rows.tolist())


@pytest.mark.parametrize(
    "name, task_id, words",
    [
        ("lora", None, "'LORA'.*LoRA changes"),
        ("prefix-tuning", None, "'PREFIX_TUNING'.*prefix tuning"),
        ("multitask", None, "give a task_id from 0 to 1"),
        ("multitask", 2, "from 0 to 1, got 2"),
        ("multitask", -1, "from 0 to 1, got -1"),
        ("cpt", 0, "not a multitask adapter"),
    ],
)
def test_other_kinds_and_tasks_are_refused(name, task_id, words):
    with pytest.raises(ValueError, match=words):
        load_soft_prompt(adapter_path(name), task_id)


def copied(name, tmp_path):
    return shutil.copytree(adapter_path(name), tmp_path / name)


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: {"prompt_embeddings": torch.ones(5, 576).to_sparse()}, "dense tensors only"),
        (lambda: {"prompt_embeddings": torch.ones(1).expand(2**20, 2**20)}, "dense tensors only"),
        (lambda: {"prompt_embeddings": torch.ones(5, 576, device="meta")}, "dense tensors only"),
        (lambda: {"prompt_embeddings": [1.0]}, "dense tensors only"),
        (lambda: {"prompt_embeddings": datetime.date(2020, 1, 1)}, "weights_only=True"),
        (lambda: torch.ones(5, 576), "tensors by name"),
        (lambda: {"prompt_embeddings": torch.ones(5, 576, dtype=torch.int8)}, "floats"),
        (lambda: {"prompt_embeddings": torch.full((5, 576), torch.nan)}, "nan at row 0"),
        (lambda: {"prompt_embeddings": torch.ones(5, 576), "score.weight": torch.ones(1)}, "score.weight"),
    ],
)
def test_bad_bin_files_are_refused(tmp_path, make, words):
    folder = copied("bin", tmp_path)
    torch.save(make(), folder / "adapter_model.bin")
    with pytest.raises(ValueError, match=words):
        load_soft_prompt(folder)


@pytest.mark.parametrize("name", ["bin", "bf16"])
def test_cut_off_and_missing_weights(tmp_path, name):
    (file,) = copied(name, tmp_path).glob("adapter_model.*")
    data = file.read_bytes()
    for size in (0, 1, 7, 100, len(data) // 2, len(data) - 1):
        file.write_bytes(data[:size])
        with pytest.raises(ValueError, match=f"{file.name} is (not a whole|damaged)"):
            load_soft_prompt(file.parent)
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        load_soft_prompt(file.parent)
    file.unlink()
    with pytest.raises(FileNotFoundError, match="neither adapter_model.safetensors nor adapter_model.bin"):
        load_soft_prompt(file.parent)


@pytest.mark.parametrize(
    "spoil, words",
    [
        (lambda t: t[:, :1].clone(), r"shape \[2, 2, 576\], got.*\[2, 1, 576\]"),
        (lambda t: t * torch.nan, "task 1.*nan"),
    ],
)
def test_bad_task_factors(tmp_path, spoil, words):
    file = copied("multitask", tmp_path) / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file({**tensors, "prefix_task_rows": spoil(tensors["prefix_task_rows"])}, file)
    with pytest.raises(ValueError, match=words):
        load_soft_prompt(file.parent, 1)


@pytest.mark.parametrize(
    "change, words",
    [
        ({"num_virtual_tokens": 7.0, "token_dim": None}, None),
        ({"num_virtual_tokens": "7"}, "num_virtual_tokens must be a positive whole number, got '7'"),
        ({"num_virtual_tokens": None}, "num_virtual_tokens must be"),
        ({"token_dim": float("nan")}, "token_dim must be"),
        ({"peft_type": "prompt_tuning "}, "'prompt_tuning '.*only PROMPT_TUNING"),
        ({"peft_type": ["LORA"]}, "peft_type must be one of"),
    ],
    ids=str,
)
def test_a_config_edited_by_hand(tmp_path, change, words):
    saved_adapter(tmp_path, 1, torch.ones(7, 8))
    file = tmp_path / "adapter-1" / "adapter_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **change}))
    if words is None:
        assert load_soft_prompt(tmp_path).shape == (7, 8)
    else:
        with pytest.raises(ValueError, match=words):
            load_soft_prompt(tmp_path)


def test_which_folder_is_meant(tmp_path):
    with pytest.raises(FileNotFoundError, match="here or in a subfolder"):
        load_soft_prompt(tmp_path)
    for i in (1, 2):
        saved_adapter(tmp_path, i, torch.ones(i, 8))
    with pytest.raises(ValueError, match=r"2 adapters, \['adapter-1', 'adapter-2'\]"):
        load_soft_prompt(tmp_path)
    with pytest.raises(NotADirectoryError, match="give the folder"):
        load_soft_prompt(tmp_path / "adapter-1" / "adapter_model.safetensors")
    shutil.copytree(tmp_path / "adapter-2", tmp_path, dirs_exist_ok=True)  # now "default" is there too
    assert len(load_soft_prompt(tmp_path)) == 2


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves the fixtures as "owner/NAME", and lists the files asked for."""
    asked = []

    def download(repo, name):
        asked.append(name)
        if not (file := adapter_path(repo.partition("/")[2]) / name).exists():
            error = OSError("404 Client Error")
            error.response = SimpleNamespace(status_code=404)
            raise error
        return str(file)

    def list_files(repo):
        folder = adapter_path(repo.partition("/")[2])
        return [file.relative_to(folder).as_posix() for file in folder.rglob("*.*")]

    client = SimpleNamespace(hf_hub_download=download, list_repo_files=list_files)
    monkeypatch.setitem(sys.modules, "huggingface_hub", client)
    monkeypatch.chdir(tmp_path)
    return asked


@pytest.mark.parametrize("name", ["cpt", "bin", "named"])
def test_a_hub_id(hub, name):
    assert torch.equal(load_soft_prompt(f"owner/{name}"), load_soft_prompt(adapter_path(name)))


def test_the_hub_is_asked_for_no_more_than_is_needed(hub, tmp_path):
    with pytest.raises(ValueError, match="LORA"):
        load_soft_prompt("owner/lora")
    assert PromptAdapterRequest.from_path("owner/cpt", 3).prompt_adapter_num_virtual_tokens == 8
    assert hub == ["adapter_config.json"] * 2
    with pytest.raises(FileNotFoundError, match="Hugging Face Hub gave no adapter_config.json.*owner/nothing"):
        load_soft_prompt("owner/nothing")
    hub.clear()
    (tmp_path / "owner").mkdir()
    with pytest.raises(FileNotFoundError, match="no such adapter folder"):
        load_soft_prompt("owner/cpt")
    assert hub == []


def test_adapters_in_a_requests_file(hub, tmp_path):
    (tmp_path / "job" / "local").mkdir(parents=True)
    saved_adapter(tmp_path / "job" / "local", 1, torch.ones(3, 8))
    names = ["owner/cpt", "local/adapter-1", "./local/../local/adapter-1/"]
    remote, local, same = (find_adapter(tmp_path / "job", name, None) for name in names)
    assert ([request.prompt_adapter_num_virtual_tokens for request in (remote, local)], same) == ([8, 3], local)
    with pytest.raises(OSError, match="no such adapter folder"):
        find_adapter(tmp_path / "job", "local/cpt", None)


@pytest.mark.weights
def test_the_example_trains_a_soft_prompt_and_serves_it(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["soft_prompt.py"])
    runpy.run_path(str(ROOT / "examples" / "soft_prompt.py"), run_name="__main__")
    answers = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert [answers["tuned Italy"], answers["tuned Germany"]] == ["'Rome'", "'Berlin'"]
    assert answers["plain Italy"] != answers["tuned Italy"]


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_neox", "opt", "bloom"])
@pytest.mark.parametrize("safe, limit", [(True, 2**28), (False, 2**28), (True, 1000)], ids=["safe", "bin", "large"])
def test_the_tables_of_a_resized_vocabulary_are_left_out(tmp_path, monkeypatch, model_type, safe, limit):
    import peft
    import transformers

    sizes = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes, tie_word_embeddings=False)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(48, mean_resizing=False)
    model = peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.warns(UserWarning, match="resized"):
        model.save_pretrained(tmp_path / "adapter", safe_serialization=safe)
    monkeypatch.setattr("prelayer.adapters.peft.MAX_BYTES", limit)
    with pytest.warns(UserWarning, match="also holds .*weight.* not loaded"):
        assert torch.equal(load_soft_prompt(tmp_path / "adapter"), model.get_prompt(1)[0])
