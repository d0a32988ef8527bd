"""The rotary layer that the plugin gives vLLM beside vLLM's own, and what a soft prompt costs vLLM's front end."""

import asyncio
import contextlib
import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from prelayer.integrations.vllm.catalogue import Catalogue, Limits, Source, checked_entries
from prelayer.integrations.vllm.embeds import PLACEHOLDER_ID, padded
from prelayer.integrations.vllm.rotary import rotary_layer
from safetensors.torch import save_file

from benchmarks import peers
from benchmarks.timing import Figure, race

HEADS, KV_HEADS, HEAD_DIM, SECTIONS, MAX_POSITION = 28, 4, 128, [16, 24, 24], 32768  # Qwen2.5-VL-7B
NUM_ROWS, WIDTH, DTYPE = 20, HEADS * HEAD_DIM, torch.bfloat16


def rotary(device: torch.device) -> Iterator[Figure]:
    """q and k are views of one projection. vLLM runs its kernel when eager, and by default compiles plain PyTorch."""
    cuda, their_class = device.type == "cuda", peers.rotary_layer_class()
    with device:
        arguments = HEAD_DIM, HEAD_DIM, MAX_POSITION, 1e6, True, DTYPE, SECTIONS
        ours, theirs = rotary_layer(their_class)(*arguments), their_class(*arguments)
    theirs._forward_method = theirs.forward_cuda if cuda else theirs.forward_cpu
    compiled = torch.compile(theirs.forward_native, fullgraph=True)
    for num_tokens in (256, 1, 8192) if cuda else (256, 1):
        positions = torch.randint(MAX_POSITION, (3, num_tokens), device=device)
        qkv = torch.randn(num_tokens, (HEADS + 2 * KV_HEADS) * HEAD_DIM, device=device).to(DTYPE)
        q, k, _ = qkv.split([WIDTH, KV_HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM], dim=1)
        for tensor, dim in (positions, 1), (q, 0), (k, 0):  # as vLLM compiles: once, for any number of tokens
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
        layers = {"prelayer": ours, "vLLM": theirs, "vLLM, compiled": compiled}
        contenders = {name: functools.partial(layer, positions, q, k) for name, layer in layers.items()}
        for name, call in contenders.items():
            expected = torch.cat(theirs.forward_native(positions, q, k), dim=1).float()
            if (torch.cat(call(), dim=1) - expected).norm() > 0.01 * expected.norm():
                raise RuntimeError(f"{name} computes something else, so its time would mean nothing")
        for mode in ("eager", "replay")[: 1 + cuda]:
            yield from race(f"M-RoPE layer, {num_tokens}", mode, contenders, cuda, 2 * (q.nbytes + k.nbytes))


def front_end() -> Iterator[Figure]:
    """What `prelayer serve` does for a request whose adapter is in memory."""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(asyncio.new_event_loop()) as loop:
        config = {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": NUM_ROWS}
        Path(folder, "adapter_config.json").write_text(json.dumps(config))
        save_file({"prompt_embeddings": torch.randn(NUM_ROWS, WIDTH)}, Path(folder, "adapter_model.safetensors"))
        entries = checked_entries([Source("name", folder)], [], Limits(WIDTH, DTYPE, 2 * MAX_POSITION))
        catalogue = Catalogue(entries, 1, DTYPE)

        def prepare(ids: list[int]) -> None:
            padded(loop.run_until_complete(catalogue.rows("name")), len([PLACEHOLDER_ID] * NUM_ROWS + ids))

        for num_tokens in (128, 4096, 32768):
            call = functools.partial(prepare, list(range(num_tokens)))
            yield from race(f"soft prompt, {num_tokens}", "eager", {"prelayer": call}, False)


def run(device: torch.device) -> Iterator[Figure]:
    yield from rotary(device)
    if device.type == "cpu":
        yield from front_end()
