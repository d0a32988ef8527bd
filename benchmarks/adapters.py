"""Many soft prompts at once: their cost in a step, and memory over many evictions."""

import functools
import gc
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import peft
import psutil
import torch
from prelayer import (
    InputState,
    LRUCacheWorkerPromptAdapterManager,
    PromptAdapterConfig,
    PromptAdapterMapping,
    PromptAdapterRequest,
    block_keys,
)
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.models import twin
from benchmarks.timing import Figure, copy_floor, race, require_equal

# The shapes of SmolLM2-135M.
HIDDEN, VOCAB, LAYERS = 576, 49152, 30
NUM_ADAPTERS, VIRTUAL_TOKENS, PROMPT_TOKENS = 256, 16, 16
CYCLES = 10_000


def random_model(device: torch.device, dtype: torch.dtype) -> nn.Module:
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 1536, "num_hidden_layers": LAYERS, "vocab_size": VOCAB}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(**sizes, **heads, tie_word_embeddings=True, eos_token_id=None, pad_token_id=0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def save_adapters(folder: Path, count: int = NUM_ADAPTERS, hidden: int = HIDDEN) -> list[PromptAdapterRequest]:
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=VIRTUAL_TOKENS, token_dim=hidden)
    paths = [folder / f"adapter{i}" for i in range(count)]
    for path in paths:
        config.save_pretrained(str(path))
        rows = 0.1 * torch.randn(VIRTUAL_TOKENS, hidden)
        save_file({"prompt_embeddings": rows}, path / "adapter_model.safetensors")
    return [PromptAdapterRequest.from_path(path, i) for i, path in enumerate(paths, start=1)]


def manager_for(model: nn.Module, device: torch.device, places: int) -> LRUCacheWorkerPromptAdapterManager:
    max_tokens = NUM_ADAPTERS * (VIRTUAL_TOKENS + PROMPT_TOKENS)
    manager = LRUCacheWorkerPromptAdapterManager(NUM_ADAPTERS, max_tokens, device, PromptAdapterConfig(places))
    manager.create_prompt_adapter_manager(model)
    return manager


def race_steps(adapters: list[PromptAdapterRequest], device: torch.device, dtype: torch.dtype) -> Iterator[Figure]:
    """`prepare` alone, which is all of a step that adapters touch: 256 requests on 256 adapters, and on none."""
    cuda, length = device.type == "cuda", VIRTUAL_TOKENS + PROMPT_TOKENS
    embedding = nn.Embedding(VOCAB, HIDDEN, device=device, dtype=dtype)
    manager = manager_for(embedding, device, NUM_ADAPTERS)
    manager.set_active_adapters(adapters, None)
    tuned, plain = (InputState(embedding.weight, NUM_ADAPTERS, NUM_ADAPTERS * length) for _ in range(2))
    rows = [manager.get_rows(adapter.prompt_adapter_id) for adapter in adapters]
    for slot, tensor in enumerate(rows):
        tuned.add_request(slot, rows=[(0, tensor)])
    slots = torch.arange(NUM_ADAPTERS, dtype=torch.int32, device=device)
    for work, first, count in (("decode", length, 1), ("prefill", 0, length)):
        ids = torch.randint(VOCAB, (NUM_ADAPTERS, count), dtype=torch.int32, device=device)
        starts = torch.arange(NUM_ADAPTERS + 1, dtype=torch.int32, device=device) * count
        batch = ids.flatten(), slots, starts, torch.full_like(slots, first)
        expected = embedding.weight[ids.long()]
        if first == 0:
            expected[:, :VIRTUAL_TOKENS] = torch.stack(rows)
        expected = expected.flatten(0, 1)
        require_equal("prelayer", tuned.prepare(*batch)[0], expected)
        out = tuned.embeds, tuned.positions
        contenders = {
            "prelayer": functools.partial(tuned.prepare, *batch, out),
            "no adapters": functools.partial(plain.prepare, *batch, out),
            "floor": copy_floor(tuned.embeds[: len(expected)], expected),
        }
        for mode in ("eager", "replay") if cuda else ("eager",):
            yield from race(f"256 adapters, {work}", mode, contenders, cuda, 2 * expected.nbytes)


def race_wrapped_steps(
    adapters: list[PromptAdapterRequest], device: torch.device, model: nn.Module
) -> Iterator[Figure]:
    """A whole step of a wrapped model, bookkeeping included, in which each of 256 tokens reads another adapter."""
    ids = torch.randint(VOCAB, (NUM_ADAPTERS, 1), device=device)

    def stepper(*batches: Sequence[PromptAdapterRequest | None]) -> Callable[[], Tensor]:
        """Each has a manager of its own, which the other contenders' turns leave as it was."""
        own, turns = twin(model), itertools.cycle(batches)
        manager = manager_for(own, device, NUM_ADAPTERS)

        def step() -> Tensor:
            requests = next(turns)
            marks = [request.prompt_adapter_id if request else 0 for request in requests]
            manager.set_active_adapters(requests, PromptAdapterMapping(marks, marks, [0] * len(marks)))
            return own(ids, use_cache=False).logits

        return step

    none = [None] * NUM_ADAPTERS
    contenders = {
        "prelayer": stepper(adapters),
        "no adapters": stepper(none),
        "all come or go at each step": stepper(adapters, none),
    }
    yield from race("256 adapters, wrapped model", "eager", contenders, device.type == "cuda")


def measure_churn(adapters: list[PromptAdapterRequest], device: torch.device, dtype: torch.dtype) -> Iterator[Figure]:
    """Each cycle reads an adapter from its file, maps it, hashes it, and evicts another."""
    manager = manager_for(nn.Embedding(8, HIDDEN, device=device, dtype=dtype), device, 8)

    def held_after(cycles: int) -> dict[str, int]:
        for i in range(cycles):
            adapter = adapters[i % NUM_ADAPTERS]
            marks = [adapter.prompt_adapter_id] * VIRTUAL_TOKENS
            manager.set_active_adapters([adapter], PromptAdapterMapping(marks, marks[:1]))
            block_keys(marks, VIRTUAL_TOKENS, [(0, manager.get_rows(marks[0]))])
        manager.check()
        gc.collect()
        held = {"host": psutil.Process().memory_info().rss}
        return held | ({"GPU": torch.cuda.memory_allocated(device)} if device.type == "cuda" else {})

    before, start = held_after(NUM_ADAPTERS), time.perf_counter()
    after = held_after(CYCLES)
    yield Figure("load and evict", "eager", "prelayer", (time.perf_counter() - start) * 1e6 / CYCLES)
    for where, size in after.items():
        yield Figure(
            f"{CYCLES} evictions, {where} growth", "memory", "prelayer", (size - before[where]) / 1e3, unit="KB"
        )


def run(device: torch.device) -> Iterator[Figure]:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with tempfile.TemporaryDirectory() as folder:
        adapters = save_adapters(Path(folder))
        yield from measure_churn(adapters, device, dtype)
        yield from race_steps(adapters, device, dtype)
        yield from race_wrapped_steps(adapters, device, random_model(device, dtype))
