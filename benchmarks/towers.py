"""Vision towers of real shapes with random weights: patched, as transformers ships them, and on flash attention.

None has Hub kernels. The flash contender makes transformers' one call for all sequences, to the same kernel as
ours. On a CPU they are tiny.
"""

import random
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from prelayer.integrations.transformers import patch
from prelayer.ops import attention as kernels
from torch import Tensor

from benchmarks.models import Step, require_close, twin
from benchmarks.timing import Figure, slow_race

FLASH = "transformers, flash"
TOWERS = {
    "Qwen3-VL": ("qwen3_vl", {"out_hidden_size": 256}),
    "Qwen2.5-VL": ("qwen2_5_vl", {"hidden_size": 1280, "out_hidden_size": 256}),
}
_TEXT = {
    "vocab_size": 8,
    "hidden_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
}


def _flash(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *, cu_seq_lens_q: Tensor, max_length_q: int, **more: Any
) -> Any:
    inputs = (t.squeeze(0).transpose(0, 1) for t in (q, k, v))
    sizes = (cu_seq_lens_q, cu_seq_lens_q), (max_length_q, max_length_q)
    return kernels.flash(*inputs, *sizes, scale=more["scaling"], causal=False)[None], None


def towers(name: str, device: torch.device) -> dict[str, Any]:
    """They share their weights."""
    model_type, vision = TOWERS[name]
    vision = {**vision, "out_hidden_size": 3584} if device.type == "cuda" else {**vision, "depth": 1}
    text = {**_TEXT, "intermediate_size": 8, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    with device:
        model = transformers.AutoModel.from_config(
            config, dtype=torch.bfloat16 if device.type == "cuda" else None
        ).eval()
    found = {"prelayer": patch(twin(model)).visual, "transformers": model.visual}
    if device.type == "cuda":
        transformers.AttentionInterface.register("varlen_flash", _flash)
        found[FLASH] = twin(model).visual
        found[FLASH].config._attn_implementation = "varlen_flash"  # its setter would look for the flash-attn package
    return found


def step_of(tower: Any, pixels: Tensor, grids: Tensor, trains: bool) -> Step:
    def step() -> Tensor:
        with torch.set_grad_enabled(trains):
            features: Tensor = tower(pixels, grids).pooler_output
            if not trains:
                return features
            tower.zero_grad()
            features.float().square().mean().backward()
        return tower.blocks[0].attn.qkv.weight.grad  # type: ignore[no-any-return]

    return step


def run(device: torch.device) -> Iterator[Figure]:
    random.seed(0)
    low, high = (16, 32) if device.type == "cuda" else (2, 4)
    images = [[1, 2 * random.randint(low, high), 2 * random.randint(low, high)] for _ in range(16)]
    works = {"16 images": images, "video": [[32, 24, 40] if device.type == "cuda" else [4, 4, 6]]}
    for name in TOWERS:
        rivals = towers(name, device)
        weight = rivals["transformers"].patch_embed.proj.weight
        chosen = {**works, "forward and backward": images[:6]} if name == "Qwen3-VL" else {"16 images": images}
        for work, sizes in chosen.items():
            grids = torch.tensor(sizes, device=device)
            pixels = torch.randn(int(grids.prod(1).sum()), weight[0].numel(), device=device, dtype=weight.dtype)
            steps = {each: step_of(tower, pixels, grids, "backward" in work) for each, tower in rivals.items()}
            require_close(f"{name} tower", steps, 0.1 if device.type == "cuda" else 1e-4)
            yield from slow_race(f"{name}, {work}, {len(pixels):,} patches", "eager", steps, device.type == "cuda")
