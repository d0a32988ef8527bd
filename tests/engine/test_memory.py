"""The cache fits what the process may use, and no request can exhaust that."""

import gc
import importlib.util
import json
import subprocess
import sys

import pytest
import torch
import transformers
from PIL import Image
from prelayer.engine import LLM
from prelayer.engine.cache.sizing import free_host_bytes
from support.chats import asking, noise, own_answer, showing

MIB = 2**20


@pytest.mark.parametrize(
    "listing, files",
    [
        ("0::/", {"memory.max": 900, "memory.current": 700, "memory.stat": f"anon 1\ninactive_file {100 * MIB}"}),
        ("0::/a/b", {"a/b/memory.max": "max", "a/b/memory.current": 5, "a/memory.max": 400, "a/memory.current": 100}),
        ("0::/a", {"a/memory.max": 999, "a/memory.high": 310, "a/memory.current": 10}),
        (
            "3:cpu:/x\n2:blkio,memory:/docker/a",
            {"memory/memory.limit_in_bytes": 500, "memory/memory.usage_in_bytes": 200},
        ),
    ],
    ids=["a container", "an ancestor", "a soft limit", "version 1"],
)
def test_a_cgroup_s_limit_counts(tmp_path, listing, files):
    for name, content in {"../../../proc/self/cgroup": listing, **files}.items():
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content * MIB if isinstance(content, int) else content}\n")
    assert free_host_bytes(tmp_path) == 300 * MIB


CAPPED = """
import json, resource, sys, psutil, transformers
from prelayer.engine import LLM

config = transformers.LlamaConfig(
    vocab_size=96, hidden_size=32, intermediate_size=8, num_hidden_layers=4, num_attention_heads=32, head_dim=256,
    max_position_embeddings=2**17,
)
model, tokenizer = transformers.LlamaForCausalLM(config), transformers.AutoTokenizer.from_pretrained(sys.argv[1])
kind, used = {"AS": (resource.RLIMIT_AS, "vms"), "DATA": (resource.RLIMIT_DATA, "data")}[sys.argv[2]]
resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), used) + 2**31, -1))
small = {"prompt": "w1", "max_tokens": 2}
large = [{"prompt": "w1", "max_tokens": 20000, "stop": lambda t: len(t) == 3}, {"prompt": "w1 " * 20000}]
answers = LLM(model, tokenizer, ignore_eos=True).generate([*large, {"prompt": "w1 " * 10**7}, *[small] * 10])
print(json.dumps([answer.error or len(answer.token_ids) for answer in answers]))
"""


@pytest.mark.parametrize("limit", ["AS", "DATA"])
def test_under_a_memory_cap_only_what_cannot_fit_fails(tiny_llava, limit):
    """A token takes 256 KiB of the cache, so 20,000 would take more than the 2 GiB that are left."""
    done = subprocess.run([sys.executable, "-c", CAPPED, tiny_llava, limit], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    early, long, huge, *small = json.loads(done.stdout)
    assert (early, small) == (3, [2] * 10)
    assert "20000 tokens exceed the" in long
    assert "30000000 characters are more than the limit of" in huge


def test_a_long_text_of_few_tokens_is_served(llava):
    texts = ["w1" + " " * 100_000 + "w2", "w1 w2", "w1 " * 30_000]
    with LLM(*llava) as llm:
        spaced, plain, long = llm.generate([asking(text=text) for text in texts])
    assert spaced.token_ids == plain.token_ids != []
    assert "90000 characters are more than the limit of 2048 tokens" in long.error


@pytest.mark.parametrize(
    "kind", ["CLIPImageProcessorPil", pytest.param("CLIPImageProcessor", marks=pytest.mark.torchvision)]
)
def test_an_image_is_refused_by_its_resized_size(llava, kind):
    if not kind.endswith("Pil") and not importlib.util.find_spec("torchvision"):
        pytest.skip("needs torchvision")
    model, processor = llava
    processor.image_processor = getattr(transformers, kind)(size={"shortest_edge": 336}, crop_size=32)
    with LLM(model, processor, max_new_tokens=6) as llm:
        thin, good = llm.generate([showing(Image.new("RGB", (2000, 1))), showing(noise(0))])
    assert "would be resized to 672000 x 336 pixels, over the limit of 67108864" in thin.error
    assert good.token_ids == own_answer(model, processor, showing(noise(0)))


@pytest.mark.parametrize("num_images", [1, 60])
def test_pixels_are_held_once_and_only_until_they_are_encoded(llava, num_images, monkeypatch):
    monkeypatch.setattr(gc, "freeze", lambda: None)  # which would hide objects from the count
    counts = []

    def count(tokens):
        if len(tokens) == 40 and len(counts) < 3:
            tensors = (thing for thing in gc.get_objects() if type(thing) is torch.Tensor)
            counts.append(sum(tensor.shape == (1, 3, 32, 32) for tensor in tensors))

    requests = [showing(noise(i % num_images), text=f"w{i}", max_tokens=60, stop=count) for i in range(60)]
    with LLM(*llava, max_batch_tokens=256) as llm:
        assert [answer.error for answer in llm.generate(requests)] == [None] * 60
    assert counts == [0] * 3
