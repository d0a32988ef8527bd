"""Time for each unit of work, at a size and at sixteen times that size. A ratio near 1 is linear."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace

import torch
from prelayer import InputState, Layout, Media, PromptEmbedsState, build_layout, place_media, position_ids

from benchmarks.timing import Call, Figure, race

HIDDEN, IMAGE_ID, FACTOR = 64, 151655, 16
QWEN = {"model_type": "qwen2_vl"}


def zeros(device: torch.device, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


def whole_prompt(state: InputState) -> Call:
    """A step over all the tokens of slot 0."""
    count, device = state.max_num_tokens, state.device
    ids, zero = zeros(device, count, dtype=torch.int32), zeros(device, 1, dtype=torch.int32)
    starts = torch.tensor([0, count], device=device)
    return lambda: state.prepare(ids, zero, starts, zero)


def step_of_slots(device: torch.device, count: int) -> Call:
    state = InputState(zeros(device, 1, HIDDEN), count, 2 * count, num_dims=3)
    ids, computed = zeros(device, 2 * count, dtype=torch.int32), zeros(device, count, dtype=torch.int32)
    batch = torch.randperm(count, device=device), 2 * torch.arange(count + 1, device=device), computed
    return lambda: state.prepare(ids, *batch)


def video(device: torch.device, count: int) -> Call:
    state, rows = InputState(zeros(device, 1, HIDDEN), 1, count, num_dims=3), zeros(device, count, HIDDEN)
    step, media = whole_prompt(state), [Media("video", 0, (count // 256, 32, 32))]
    return lambda: (state.add_request(0, place_media(QWEN, count, media), [(0, rows)]), step())


def random_positions(device: torch.device, count: int) -> Call:
    state, dense = InputState(zeros(device, 1, HIDDEN), 1, count, num_dims=3), torch.randint(2**20, (3, count))
    step = whole_prompt(state)
    return lambda: (state.add_request(0, Layout.from_dense(dense)), step())


def alternating_embeds(device: torch.device, count: int) -> Call:
    state, embeds = PromptEmbedsState(1, HIDDEN, torch.bfloat16, device), zeros(device, count, HIDDEN)
    request = SimpleNamespace(req_id=0, prompt_embeds=embeds.clone(), prompt_is_token_ids=torch.arange(count) % 2 == 0)
    zero, starts = zeros(device, 1, dtype=torch.int32), torch.tensor([0, count], device=device)
    batch = SimpleNamespace(num_reqs=1, idx_mapping=zero, query_start_loc=starts)
    return lambda: (state.add_request(0, request), state.apply(batch, zero, embeds))


def alternating_padding(device: torch.device, count: int) -> Call:
    ids, mask = zeros(device, 1, count, dtype=torch.int64), torch.arange(count, device=device)[None] % 2
    return lambda: position_ids(QWEN, ids, mask)


def images(device: torch.device, count: int) -> Call:
    ids, grids = torch.tensor([0, 0, *[IMAGE_ID] * 16] * count), torch.tensor([(1, 8, 8)] * count)
    state = InputState(zeros(device, 1, HIDDEN), 1, len(ids), num_dims=3)
    step, rows = whole_prompt(state), [(2 + 18 * i, zeros(device, 16, HIDDEN)) for i in range(count)]
    return lambda: (state.add_request(0, build_layout(QWEN, ids, image_grid_thw=grids), rows), step())


# How to make the work, its larger size, and its unit. Prompts are built, admitted and served in one step.
WORKS: dict[str, tuple[Callable[[torch.device, int], Call], int, str]] = {
    "a step of every slot": (step_of_slots, 65_536, "slot"),
    "a video": (video, 2**20, "token"),
    "random positions": (random_positions, 2**20, "token"),
    "embeddings at every other token": (alternating_embeds, 2**20, "token"),
    "padding at every other token": (alternating_padding, 2**17, "token"),
    "images": (images, 10_000, "image"),
}


def run(device: torch.device) -> Iterator[Figure]:
    for work, (make, size, unit) in WORKS.items():
        sizes = {"a sixteenth": size // FACTOR, "full size": size}
        contenders = {name: make(device, count) for name, count in sizes.items()}
        for figure in race(f"{work}, {size} {unit}s", "eager", contenders, device.type == "cuda"):
            scale = 1000 / sizes[figure.contender]
            yield figure._replace(median=figure.median * scale, spread=figure.spread * scale, unit=f"ns/{unit}")
