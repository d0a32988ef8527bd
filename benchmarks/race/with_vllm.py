"""vLLM's side: its asynchronous engine and renderer, as its batch runner and Ray Data use them."""

import asyncio
import importlib.util
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import torch

from benchmarks.race.jobs import JOBS, Folder
from benchmarks.race.referee import Engine, Reply

_ON_GPU = {
    "max_num_seqs": 1024,  # both limits are what vllm.LLM picks on an H100 or H200
    "max_num_batched_tokens": 16384,
    # Its own sizes end at 512. A larger batch would decode without a CUDA graph, and leave the GPU idle half the time.
    "cudagraph_capture_sizes": [1, 2, 4, *range(8, 256, 8), *range(256, 512, 16), *range(512, 1025, 64)],
}
_ON_CPU = {  # for scripts/test_vllm.sh's environment, which has none of vLLM's compiled parts
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 32,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 256,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


def _settings(folder: Folder, device: torch.device, cache_gb: float | None) -> dict[str, Any]:
    longest = max(job.text_tokens[1] + job.new_tokens for job in map(folder.sized, JOBS))
    settings = {
        "max_model_len": 2 ** longest.bit_length(),
        "limit_mm_per_prompt": {"image": 1, "video": 0},
        "allowed_local_media_path": str(folder.path),
        "renderer_num_workers": min(8, os.cpu_count() or 1),
        # No prompt or image comes twice. With both caches off, vLLM hashes neither.
        "mm_processor_cache_gb": 0,
        "enable_prefix_caching": False,
        "disable_log_stats": True,
        **(_ON_GPU if device.type == "cuda" else _ON_CPU),
    }
    if not importlib.util.find_spec("flashinfer"):
        settings["gdn_prefill_backend"] = "triton"
    if cache_gb := cache_gb or (0.05 if device.type == "cpu" else None):
        # vLLM refuses to start unless this share of the memory is free.
        settings |= {"kv_cache_memory_bytes": int(cache_gb * 1e9), "gpu_memory_utilization": 0.01}
    return settings


@contextmanager
def engine(
    folder: Folder, model: str, device: torch.device, cache_gb: float | None, options: Mapping[str, Any]
) -> Iterator[Engine]:
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.renderers import ChatParams
    from vllm.sampling_params import RequestOutputKind
    from vllm.utils.gc_utils import freeze_gc_heap
    from vllm.v1.engine.async_llm import AsyncLLM

    async def start() -> AsyncLLM:
        settings = _settings(folder, device, cache_gb) | dict(options)
        return AsyncLLM.from_engine_args(AsyncEngineArgs(model=str(folder.path / model), **settings))

    async def answer(messages: Any = None, prompt: str | None = None, **sampling: Any) -> Reply:
        if messages:
            _, (inputs,) = await llm.renderer.render_chat_async([messages], chat)
        else:
            (inputs,) = await llm.renderer.render_cmpl_async([{"prompt": prompt}])
        # An answer is decoded once, at its end, as prelayer's is.
        params = SamplingParams(**sampling, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)
        *_, result = [result async for result in llm.generate(inputs, params, uuid.uuid4().hex)]
        ids = result.outputs[0].token_ids
        return Reply(len(result.prompt_token_ids), len(ids), llm.get_tokenizer().decode(ids, skip_special_tokens=True))

    async def answer_all(requests: list[dict[str, Any]]) -> list[Reply]:
        return await asyncio.gather(*(answer(**request) for request in requests))

    async def stop() -> None:
        llm.shutdown()

    chat = ChatParams(chat_template_kwargs={"add_generation_prompt": True, "tokenize": False})
    with closing(importlib.import_module("uvloop").new_event_loop()) as loop:
        llm = loop.run_until_complete(start())
        freeze_gc_heap()  # as its server does
        try:
            yield lambda requests: loop.run_until_complete(answer_all(requests))
        finally:
            loop.run_until_complete(stop())
