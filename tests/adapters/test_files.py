"""Files that clients and PEFT write."""

import io
import json
import pickle
import shutil
import struct

import pytest
import torch
from prelayer import load_embeds, load_soft_prompt
from safetensors.torch import load_file, save
from support import adapter_path

ROWS = torch.arange(24.0).view(3, 8)


def with_header(header, payload):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + payload


def torch_saved(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return file.getvalue()


@pytest.mark.parametrize("tensors", [{"x": ROWS}, {"x": ROWS[None].bfloat16()}, {"a": ROWS + 1, "prompt_embeds": ROWS}])
def test_embeds_load_from_bytes_and_paths(tensors, tmp_path):
    path = tmp_path / "rows.safetensors"
    path.write_bytes(save(tensors))
    loaded = [load_embeds(source) for source in (path, str(path), path.read_bytes(), bytearray(path.read_bytes()))]
    path.write_bytes(b"")  # nothing may still be mapped
    assert [rows.tolist() for rows in loaded] == [ROWS.tolist()] * 4


@pytest.mark.parametrize(
    "data, words",
    [
        (torch_saved(ROWS), "pickle"),
        (pickle.dumps([1.0]), "pickle"),
        (with_header({"x": {"dtype": "F32", "shape": [2**20, 2**20], "data_offsets": [0, 16]}}, bytes(16)), "whole"),
        (with_header({"x": {"dtype": "F32", "shape": [2**20, 2**20], "data_offsets": [0, 2**42]}}, bytes(16)), "whole"),
        (save({"x": ROWS})[:-1], "whole"),
        (b"", "whole"),
        (save({"x": ROWS.where(ROWS != 9, torch.nan)}), "nan at row 1, column 1"),
        (save({"x": ROWS.where(ROWS != 9, -torch.inf).half()}), "-inf at row 1, column 1"),
        (save({"x": ROWS.long()}), "int64"),
        (save({"x": ROWS[0]}), r"\[8\]"),
        (save({"x": ROWS[:0]}), r"\[0, 8\]"),
        (save({"a": ROWS, "b": ROWS + 1}), r"\['a', 'b'\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_client_files_are_refused(data, words):
    with pytest.raises(ValueError, match=words):
        load_embeds(data)


@pytest.mark.parametrize("name, count", [("capitals", 16), ("sentiment", 16), ("text-init", 10)])
def test_prompt_tuning(name, count):
    rows = load_soft_prompt(adapter_path(name))
    assert rows.shape == (count, 576)
    assert torch.equal(rows, load_file(adapter_path(name) / "adapter_model.safetensors")["prompt_embeddings"])


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(adapter_path("text-init"), tmp_path / "adapter")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_saved_by_an_editor(folder, encoding):
    config = folder / "adapter_config.json"
    config.write_text(config.read_text(), encoding=encoding, newline="\r\n")
    assert load_soft_prompt(folder).shape == (10, 576)


@pytest.mark.parametrize(
    "file, content, words",
    [
        ("adapter_config.json", b'{\n"peft_type": }', "adapter_config.json.*line 2"),
        ("adapter_config.json", b"[]", "adapter_config.json.*object"),
        ("adapter_config.json", b'{"peft_type": "LORA"}', "LORA"),
        ("adapter_model.safetensors", save({"prompt_embeddings": ROWS}), r"\[3, 8\].*\[10, 576\]"),
        ("adapter_model.safetensors", save({"prompt_embeddings": torch.full((10, 576), torch.nan)}), "nan"),
        ("adapter_model.safetensors", save({"other": ROWS}), "other"),
        ("adapter_model.safetensors", save({"prompt_embeddings": ROWS})[:40], "whole"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_adapters_are_refused(folder, file, content, words):
    (folder / file).write_bytes(content)
    with pytest.raises(ValueError, match=words):
        load_soft_prompt(folder)


def test_a_missing_adapter(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        load_soft_prompt(tmp_path / "nowhere")
