"""Draws tokens. A draw depends on the seed, the request and the token's index, and not on the rest of the batch."""

import hashlib
import numbers
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prelayer._checks import bounded, show

_MIN_TEMPERATURE = 1e-5  # anything colder is greedy, as in vLLM


class Sampling(NamedTuple):
    temperature: float
    top_p: float
    top_k: int


class Draw(NamedTuple):
    row: int  # of the logits
    sampling: Sampling
    uniform: float


def checked_sampling(temperature: Any, top_p: Any, top_k: Any) -> Sampling | None:
    """None is greedy."""
    for name, value in (("temperature", temperature), ("top_p", top_p)):
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, got {show(value)}")
    if not 0 <= temperature <= 1e6:
        raise ValueError(f"temperature must be from 0 to 1000000, got {show(temperature)}")
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {show(top_p)}")
    top_k = max(bounded("top_k", top_k, -1), 0)
    return None if temperature < _MIN_TEMPERATURE else Sampling(float(temperature), float(top_p), top_k)


def uniform(seed: int, number: int, index: int) -> float:
    """In (0, 1]."""
    bits = hashlib.blake2b(struct.pack("<3Q", seed, number, index), digest_size=4).digest()
    return (int.from_bytes(bits, "little") + 1) / 2**32


def sample_(tokens: Tensor, logits: Tensor, draws: Sequence[Draw]) -> None:
    """Sets the `tokens` of the draws' rows. Temperature comes first, then top_k, then top_p, as in transformers."""
    for is_cut in (False, True):  # only a cut needs the sort
        rows = [(d.row, *d.sampling, d.uniform) for d in draws if is_cut == (d.sampling[1:] != (1.0, 0))]
        if not rows:
            continue
        table = torch.tensor(rows, dtype=torch.float64, device="cpu", pin_memory=logits.is_cuda)
        row, temperature, top_p, top_k, chance = table.to(logits.device, non_blocking=True).split(1, dim=1)
        index = row[:, 0].long()
        scores, order = logits[index], None
        if is_cut:
            scores, order = scores.sort(dim=1, descending=True, stable=True)
            last = torch.where(top_k > 0, top_k, scores.size(1)).clamp(max=scores.size(1)).long() - 1
            scores = scores.masked_fill(scores < scores.gather(1, last), -torch.inf)
        sums = (scores.float() / temperature.float()).softmax(1).cumsum(1, dtype=torch.float64)
        total = sums.gather(1, _reaching(sums, top_p * sums[:, -1:]))
        chosen = _reaching(sums, chance * total)
        tokens[index] = (chosen if order is None else order.gather(1, chosen))[:, 0]


def _reaching(sums: Tensor, mass: Tensor) -> Tensor:
    return torch.searchsorted(sums, mass).clamp(max=sums.size(1) - 1)
