"""Building positions: a batch beside transformers, and an admission beside vLLM."""

import functools
import random
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from prelayer import InputState, Layout, Media, RopeState, place_media, position_ids
from prelayer.config import EngineConfig, load_config
from torch import Tensor
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLModel

from benchmarks import peers
from benchmarks.timing import Figure, race, require_equal

NUM_SLOTS, MAX_MODEL_LEN = 8, 330_000
# Prompts, their length, and the images in each. Here and below, the last is ten times the one before.
BATCHES = {"1 x 64": (1, 64, 1), "64 x 2k": (64, 2048, 1), "64 x 20k": (64, 20_480, 10)}
# Prompt length and its one item. An interval of 0.75 s is exact in float32 and float64, so vLLM agrees.
ADMISSIONS = {
    "image 1k": (1024, Media("image", 20, (1, 60, 64))),
    "video 32k": (32_818, Media("video", 20, (128, 32, 32), 0.75)),
    "video 320k": (328_180, Media("video", 20, (1280, 32, 32), 0.75)),
}


def image_batch(config: Any, num_prompts: int, length: int, num_images: int, device: torch.device) -> dict[str, Tensor]:
    """Left-padded prompts of up to `length` tokens, about half of them under images."""
    rng, side = random.Random(0), int((length / num_images / 2) ** 0.5)
    types, mask = (
        torch.zeros(num_prompts, length, dtype=torch.int64),
        torch.ones(num_prompts, length, dtype=torch.int64),
    )
    grids = []
    for row in range(num_prompts):
        padding = rng.randrange(length // 8) if row else 0
        mask[row, :padding] = 0
        for image in range(num_images):
            height, width = side - rng.randrange(2), side - rng.randrange(2)
            start = padding + 4 + image * ((length - padding) // num_images)
            types[row, start : start + height * width] = 1
            grids.append((1, 2 * height, 2 * width))
    ids = torch.where(types == 1, config.image_token_id, torch.randint(1000, types.shape))
    inputs = {
        "input_ids": ids,
        "attention_mask": mask,
        "mm_token_type_ids": types,
        "image_grid_thw": torch.tensor(grids),
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def race_batches(config: Any, loaded: EngineConfig, device: torch.device) -> Iterator[Figure]:
    model = object.__new__(Qwen2_5_VLModel)  # get_rope_index reads only the config
    vars(model)["config"] = config
    for work, shape in BATCHES.items():
        inputs = image_batch(config, *shape, device)
        contenders = {
            "prelayer": functools.partial(position_ids, loaded, **inputs),
            "transformers": functools.partial(model.get_rope_index, **inputs),
            "floor": functools.partial(torch.zeros, 3, *shape[:2], dtype=torch.int64, device=device),
        }
        for got, expected in zip(contenders["transformers"](), contenders["prelayer"](), strict=True):
            require_equal("transformers", got, expected)
        yield from race(f"position_ids, {work}", "eager", contenders, device.type == "cuda")


def vllm_admission(config: Any, num_tokens: int, media: Media, expected: Layout) -> Callable[[], None]:
    """What vLLM's GPU runner does for a new request's positions."""
    rope = peers.vllm_inputs().RopeState(3, NUM_SLOTS, 8192, MAX_MODEL_LEN, torch.device("cuda"))
    methods = ("iter_mm_grid_thw", "get_mrope_input_positions")
    code = peers.definitions("vllm/model_executor/models/qwen2_5_vl.py", methods, np=np)
    model = type("Model", (), {"config": config, **{name: getattr(code, name) for name in methods}})()
    data = {f"{media.kind}_grid_thw": media.grid, "second_per_grid_ts": media.seconds_per_grid}
    feature = SimpleNamespace(
        modality=media.kind,
        mm_position=SimpleNamespace(offset=media.offset),
        data={name: SimpleNamespace(data=torch.tensor(value)) for name, value in data.items()},
    )
    token_ids = [0] * num_tokens

    def admit() -> None:
        rope.init_prefill_positions(1, model, token_ids, [feature])
        rope.apply_staged_writes()

    admit()
    torch.cuda.synchronize()
    require_equal("vLLM", rope.read_prefill_positions(1, num_tokens).cpu().long(), expected.dense())
    return admit


def race_admissions(config: Any, loaded: EngineConfig, device: torch.device) -> Iterator[Figure]:
    cuda = device.type == "cuda"
    state = InputState(torch.zeros(1, 8, device=device), NUM_SLOTS, 8192, num_dims=3)

    def place(num_tokens: int, media: Media) -> Layout:
        return place_media(loaded, num_tokens, [Media(*media)])

    def admit(num_tokens: int, media: Media) -> None:
        state.add_request(1, place(num_tokens, media))

    def get_mrope_input_positions(token_ids: list[int], media: Media) -> tuple[Layout, int | float]:
        layout = place(len(token_ids), media)
        return layout, layout.delta

    rope = RopeState(3, NUM_SLOTS, 8192, MAX_MODEL_LEN, device)
    model = SimpleNamespace(get_mrope_input_positions=get_mrope_input_positions)
    for work, prompt in ADMISSIONS.items():
        num_tokens, media = prompt
        contenders = {
            "prelayer": functools.partial(admit, *prompt),
            "place_media alone": functools.partial(place, *prompt),
            "RopeState": functools.partial(rope.init_prefill_positions, 1, model, [0] * num_tokens, media),
        }
        if cuda:
            contenders["vLLM"] = vllm_admission(config, *prompt, place(*prompt))
        yield from race(f"admission, {work}", "eager", contenders, cuda)


def run(device: torch.device) -> Iterator[Figure]:
    config = Qwen2_5_VLConfig(vision_config={"tokens_per_second": 2})
    loaded = load_config(config)
    yield from race_batches(config, loaded, device)
    yield from race_admissions(config, loaded, device)
