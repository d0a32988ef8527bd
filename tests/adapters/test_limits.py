"""The limits of docs/limits.md on files and prompts: taken up to them, and refused past them."""

import io
import json
import os
import pickle
import threading
import zipfile

import pytest
import torch
from prelayer import Media, build_layout, load_config, load_embeds, load_soft_prompt, place_media
from safetensors.torch import save
from support import adapter_path

MIB = 2**20
ROWS = torch.ones(2, 4)


def sparse_file(path, size):
    with path.open("wb") as file:
        file.truncate(size)
    return path


def nested(depth, key="a"):
    return '{"%s": ' % key * (depth - 1) + "{}" + "}" * (depth - 1)  # noqa: UP031


@pytest.fixture
def adapter(tmp_path):
    config = {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 2}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize(
    "name, mib, read",
    [
        ("config.json", 32, load_config),
        ("sentence_bert_config.json", 32, lambda path: load_config({}, path)),
        ("adapter_config.json", 32, lambda path: load_soft_prompt(path.parent)),
        ("adapter_model.safetensors", 256, lambda path: load_soft_prompt(path.parent)),
        ("adapter_model.bin", 256, lambda path: load_soft_prompt(path.parent)),
        ("rows.safetensors", 16384, load_embeds),
    ],
)
def test_a_file_that_is_too_large(adapter, name, mib, read):
    with pytest.raises(ValueError, match=f"{name} is larger than the limit of {mib} MiB"):
        read(sparse_file(adapter / name, mib * MIB + 1))


def test_a_config_of_the_largest_size(tmp_path):
    (tmp_path / "config.json").write_text('{"n_positions": 7}'.ljust(32 * MIB))
    assert load_config(tmp_path).model_config.max_model_len == 7


def test_a_pipe_is_read_only_if_the_user_names_it_and_only_up_to_the_limit(adapter):
    for name, read in [("config.json", load_config), ("adapter_model.safetensors", load_soft_prompt)]:
        os.mkfifo(adapter / name)
        with pytest.raises(ValueError, match=f"{name} is a pipe or a device"):
            read(adapter)

    pipe = adapter / "config.json"
    threading.Thread(target=pipe.write_text, args=['{"n_positions": 7}'], daemon=True).start()
    assert load_config(pipe).model_config.max_model_len == 7
    threading.Thread(target=pipe.write_bytes, args=[b" " * 33 * MIB], daemon=True).start()
    with pytest.raises(ValueError, match="limit of 32 MiB"):
        load_config(pipe)


@pytest.mark.parametrize("key", ["a", "text_config"])
def test_nesting(tmp_path, key):
    path = tmp_path / "config.json"
    path.write_text(nested(64, key))
    for config in (path, json.loads(nested(64, key))):
        assert build_layout(load_config(config), [1, 2]).num_dims == 1
    for depth, words in [(65, "nested more than 64 levels deep"), (100_000, "recursion depth")]:
        path.write_text(nested(depth, key))
        with pytest.raises(ValueError, match=f"config.json.*{words}"):
            load_config(path)
    with pytest.raises(ValueError, match="nested more than 64 levels deep"):
        load_config(json.loads(nested(65, key)))


@pytest.mark.parametrize("digits, words", [(42, "n_positions must be at most 1e\\+40"), (5000, "json.*4300 digits")])
def test_a_number_that_is_too_long(tmp_path, digits, words):
    (tmp_path / "config.json").write_text(f'{{"n_positions": {"9" * digits}}}')
    with pytest.raises(ValueError, match=words):
        load_config(tmp_path)


def test_a_safetensors_header_that_is_too_long():
    assert torch.equal(load_embeds(save({"x": ROWS}, {"note": "a" * (MIB - 200)})), ROWS)
    with pytest.raises(ValueError, match="header of .* over the limit of 1048576"):
        load_embeds(save({"x": ROWS}, {"note": "a" * MIB}))


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "content, words",
    [
        (lambda: Call(bytearray, 2**60), "adapter_model.bin.*MemoryError"),
        (lambda: Call(bytearray, 8), "dense tensors only"),
        (lambda: Call(torch.FloatTensor, 2, 4), "dense tensors only"),  # whatever memory held
    ],
)
def test_a_bin_file_that_asks_for_memory(adapter, zipped, content, words):
    file = adapter / "adapter_model.bin"
    torch.save({"prompt_embeddings": ROWS}, file, _use_new_zipfile_serialization=zipped)
    try:
        torch.load(file, weights_only=True)
    except pickle.UnpicklingError:  # from torch 2.16, for any file that is not zipped
        with pytest.raises(ValueError, match="older format"):
            load_soft_prompt(adapter)
        return
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn)[: 2 + zipped]:
        torch.save({"prompt_embeddings": ROWS.to(dtype)}, file, _use_new_zipfile_serialization=zipped)
        assert torch.equal(load_soft_prompt(adapter).float(), ROWS)
    torch.save({"prompt_embeddings": content()}, file, _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match=words):
        load_soft_prompt(adapter)


def test_a_bin_file_whose_index_is_too_long(adapter):
    torch.save({"prompt_embeddings": "a" * MIB}, adapter / "adapter_model.bin")
    with pytest.raises(ValueError, match="index of .* over the limit of 1048576"):
        load_soft_prompt(adapter)


def test_a_small_bin_file_that_unpacks_to_too_much(adapter):
    file, block = adapter / "adapter_model.bin", torch.zeros(512, 512)
    torch.save({str(i): block.T for i in range(257)}, file)
    with pytest.raises(ValueError, match="unpacks to 269484032 bytes"):
        load_soft_prompt(adapter)
    packed = io.BytesIO((adapter_path("bin") / file.name).read_bytes())
    with zipfile.ZipFile(packed, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped, zipped.open("x", "w") as member:
        for _ in range(256):
            member.write(bytes(MIB))
    file.write_bytes(packed.getvalue())
    with pytest.raises(ValueError, match="unpacks to .* over the limit of 268435456"):
        load_soft_prompt(adapter)


def test_the_rank_of_a_multitask_adapter(tmp_path):
    config = {"peft_type": "MULTITASK_PROMPT_TUNING", "num_virtual_tokens": 2}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))

    def load(rank):
        factors = {"prefix_task_cols": torch.ones(1, 2, rank), "prefix_task_rows": torch.ones(1, rank, 4)}
        (tmp_path / "adapter_model.safetensors").write_bytes(save({"prompt_embeddings": ROWS, **factors}))
        return load_soft_prompt(tmp_path, 0)

    assert torch.equal(load(1024), ROWS * 1024)
    with pytest.raises(ValueError, match="rank 1025, over the limit of 1024"):
        load(1025)


def test_frames_in_a_prompt():
    qwen, half = {"model_type": "qwen2_vl"}, 2**21
    videos = [Media("video", offset, (half, 2, 2)) for offset in (0, half)]
    assert place_media(qwen, 2**31 - 1, videos).dense(2 * half - 1, 2 * half).flatten().tolist() == [
        2 * half - 1,
        half,
        half,
    ]
    with pytest.raises(ValueError, match="video 2 brings the prompt to .* over the limit of 4194304"):
        place_media(qwen, 2**31 - 1, [*videos, Media("video", 2 * half, (2**30, 2, 2))])
