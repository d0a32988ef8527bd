"""Damaged configs, requests, adapters, tensor files and arguments."""

import io
import json
import struct
import zipfile

import pytest
import torch
from prelayer import Rotary, known_families, load_config, load_embeds, load_soft_prompt
from prelayer.cli import main
from prelayer.cli.inspect import SECTIONS
from prelayer.config import hub
from safetensors.torch import save
from support import adapter_path, read_cases
from support.config_samples import EVERY_RULE, SENTENCE_BERT, YARN
from support.fuzzing import MAX_MESSAGE, STRINGS, damaged, fuzz, spoilt, spoilt_json

ERRORS = TypeError, ValueError, OSError
ROTARY = [{"model_type": case["model_type"], **case["config"]} for case in read_cases("rotary.jsonl")]
FIELDS = ["text_config", "thinker_config", "rope_scaling", "rope_parameters", "rope_theta", "rotary_kwargs", "head_dim"]
FIELDS += ["partial_rotary_factor", "mrope_section", "model_max_length", "factor", "dtype", "full_attention", *STRINGS]
ROWS = torch.arange(24.0).view(3, 8)


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    """Damage can turn a name into a hub id."""

    def download(repo, name, revision):
        raise ImportError("no hub in this test")

    monkeypatch.setattr(hub, "_download", download)


@pytest.mark.parametrize("samples", [EVERY_RULE, ROTARY], ids=["rules", "rotary"])
def test_configs(tmp_path, samples):
    def attempt(rng):
        fields = rng.choice(samples)
        fields = {**fields, "rope_scaling": YARN} if rng.random() < 0.2 else fields
        (tmp_path / "config.json").write_bytes(spoilt_json(rng, fields, keys=FIELDS))
        config = load_config(tmp_path, enable_prefix_caching=rng.random() < 0.5)
        json.dumps([section(config) for section in SECTIONS.values()])
        if samples is ROTARY:
            assert Rotary.from_config(config, "full_attention").inv_freq.isfinite().all()

    fuzz(attempt, 600, ERRORS)


def test_sentence_bert_configs(tmp_path):
    def attempt(rng):
        (tmp_path / "sentence.json").write_bytes(spoilt_json(rng, SENTENCE_BERT, keys=FIELDS))
        assert load_config(rng.choice(EVERY_RULE), tmp_path / "sentence.json").model_config.max_model_len > 0

    fuzz(attempt, 200, ERRORS)


def spoilt_safetensors(rng, data):
    if rng.random() < 0.4:
        return damaged(rng, data)
    size = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:size])
    if rng.random() < 0.3:
        entry = header[rng.choice([name for name in header if name != "__metadata__"])]
        dtype, bits = rng.choice([("F64", 64), ("C64", 64), ("U16", 16), ("F8_E4M3", 8), ("F8_E8M0", 8), ("F4", 4)])
        entry.update(dtype=dtype, shape=[*entry["shape"][:-1], entry["shape"][-1] * 32 // bits])
    else:
        header = spoilt(rng, header, keys=["__metadata__", "prompt_embeds"])
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data[size:]


def spoilt_archive(rng, data):
    """Mostly a sound archive around a damaged pickle."""
    if rng.random() < 0.3:
        return damaged(rng, data)
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            new.writestr(name, damaged(rng, old.read(name)) if name.endswith(".pkl") else old.read(name))
    return result.getvalue()


def test_embeddings_from_a_client():
    def attempt(rng):
        rows = load_embeds(spoilt_safetensors(rng, save({"x": rng.choice([ROWS, ROWS[None]])})))
        assert rows.dim() == 2
        assert rows.double().isfinite().all()

    fuzz(attempt, 1000, ValueError)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["text-init", "multitask", "bin"])
def test_adapter_folders(tmp_path, name):
    files = {file.name: file.read_bytes() for file in sorted(adapter_path(name).glob("adapter_*"))}
    config, weights = files

    def attempt(rng):
        if rng.random() < 0.4:
            change = {config: spoilt_json(rng, json.loads(files[config]))}
        else:
            change = {weights: (spoilt_archive if name == "bin" else spoilt_safetensors)(rng, files[weights])}
        for file, data in (files | change).items():
            (tmp_path / file).write_bytes(data)
        assert load_soft_prompt(tmp_path, 1 if name == "multitask" else None).double().isfinite().all()

    fuzz(attempt, 300, ValueError)


def test_arguments_of_show(capsys, tmp_path):
    small = ["1", "2", "3", "28", "56", "100"]
    odd = [
        "0",
        "-1",
        "1.5",
        ".0000001",
        "0." + "0" * 320 + "1",
        "9" * 12,
        "9" * 400,
        "9" * 5000,
        "²",
        "٣",
        "",
        "\x1b[2J",
    ]
    forms = {"--text": "{}", "--image": "{}x{}", "--video": "{}x{}x{}@{}", "--audio": "{}", "--target": "{}x{}"}

    def attempt(rng):
        config = {"model_type": rng.choice(sorted(known_families())), "vision_config": {"patch_size": 14}}
        (tmp_path / "config.json").write_bytes(
            spoilt_json(rng, config) if rng.random() < 0.3 else json.dumps(config).encode()
        )
        arguments = ["show", str(tmp_path)]
        for flag in rng.choices(list(forms), [3, 3, 4, 1, 1], k=rng.randint(1, 3)):
            text = forms[flag].format(*(rng.choice(odd if rng.random() < 0.12 else small) for _ in range(4)))
            arguments.append(f"{flag}={text}{'+audio' * (flag == '--video' and rng.random() < 0.3)}")
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        assert (bool(out), "error: " in err) == (status == 0, status != 0)
        assert "\x1b" not in out + err
        assert len(err) < MAX_MESSAGE
        return status == 0

    fuzz(attempt, 200, ())
