"""Batches at the shapes of Qwen2.5-VL-7B."""

import random
from dataclasses import dataclass, field

import torch
from torch import Tensor

HIDDEN, VOCAB, DTYPE = 3584, 152064, torch.bfloat16
NUM_SLOTS, MAX_TOKENS, MAX_MODEL_LEN = 256, 8192, 16384


@dataclass
class Request:
    positions: Tensor  # of the prompt, [3, n]
    first: int  # index of its first token in the step
    count: int  # its tokens in the step
    media: list[tuple[int, Tensor]] = field(default_factory=list)
    prompt_embeds: Tensor | None = None

    @property
    def delta(self) -> int:
        return int(self.positions.max()) + 1 - self.positions.size(1)

    @property
    def rows(self) -> list[tuple[int, Tensor]]:
        return self.media if self.prompt_embeds is None else [(0, self.prompt_embeds)]

    def get_mrope_input_positions(self, token_ids: object, features: object) -> tuple[Tensor, int]:
        return self.positions, self.delta


def prompt_positions(*parts: int | tuple[int, int, int], time_step: float = 1.5) -> Tensor:
    """Each part is a number of text tokens or a (t, h, w) grid."""
    pieces, cursor = [], 0
    for part in parts:
        if isinstance(part, int):
            piece = torch.arange(part).expand(3, part)
        else:
            times = (torch.arange(part[0]) * time_step).long()
            piece = torch.cartesian_prod(times, torch.arange(part[1]), torch.arange(part[2])).T
        pieces.append(piece + cursor)
        cursor = int(pieces[-1].max()) + 1
    return torch.cat(pieces, dim=1)


def step_workloads(hidden: int, device: torch.device) -> dict[str, list[Request]]:
    def rows(count: int) -> Tensor:
        return torch.randn(count, hidden, device=device).to(DTYPE)

    def decodes(count: int) -> list[Request]:
        return [Request(prompt_positions(20, (1, 16, 16), 100), 400 + i, 1) for i in range(count)]

    def embeddings(count: int) -> Request:
        return Request(prompt_positions(count), 0, count, prompt_embeds=rows(count))

    def two_images() -> Request:
        positions = prompt_positions(20, (1, 24, 24), 10, (1, 16, 20), 74)
        return Request(positions, 0, 1000, [(20, rows(576)), (606, rows(320))])

    video = Request(prompt_positions(20, (32, 16, 16), 30), 20, 7937, [(20, rows(8192))])
    texts = [Request(prompt_positions(1000), 0, 1000) for _ in range(2)]
    mixed = [*decodes(192), *texts, embeddings(1000), embeddings(1000), *(two_images() for _ in range(4))]
    random.Random(0).shuffle(mixed)
    return {
        "decode 256": decodes(256),
        "text 8192": [Request(prompt_positions(1024), 0, 1024) for _ in range(8)],
        "video 8192": [*decodes(255), video],
        "embeddings 8192": [embeddings(1024) for _ in range(8)],
        "mixed 8192": mixed,
    }


class Batch:
    """The tensors that a scheduler would hand over."""

    def __init__(self, requests: list[Request], device: torch.device) -> None:
        self.requests = dict(zip(random.Random(1).sample(range(NUM_SLOTS), len(requests)), requests, strict=True))
        self.num_reqs = len(requests)
        counts = torch.tensor([request.count for request in requests])
        self.num_scheduled_tokens = counts.numpy()
        self.num_tokens = int(counts.sum())

        def by_slot(values: list[int]) -> Tensor:
            table = torch.zeros(NUM_SLOTS, dtype=torch.int32)
            table[list(self.requests)] = torch.tensor(values, dtype=torch.int32)
            return table.to(device)

        self.idx_mapping = torch.tensor(list(self.requests), dtype=torch.int32, device=device)
        self.query_start_loc = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).to(device, torch.int32)
        self.num_computed_tokens = by_slot([request.first for request in requests])
        self.prefill_lens = by_slot([request.positions.size(1) for request in requests])
        self.token_indices = torch.cat([torch.arange(r.first, r.first + r.count) for r in requests]).to(device)

        # Tokens under rows share one placeholder id, as they do in an engine.
        ids = torch.randint(VOCAB, (self.num_tokens,), dtype=torch.int32)
        self.is_media = torch.zeros(self.num_tokens, dtype=torch.bool)
        self.media: list[Tensor] = []
        for start, request in zip(self.query_start_loc.tolist(), requests, strict=False):
            for offset, rows in request.rows:
                low, high = max(offset, request.first), min(offset + len(rows), request.first + request.count)
                tokens = slice(start + low - request.first, start + high - request.first)
                ids[tokens] = 0
                if request.media:
                    self.is_media[tokens] = True
                    self.media.append(rows[low - offset : high - offset])
        self.input_ids = ids.to(device)
