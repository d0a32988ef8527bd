"""Picks tokens from logits. A draw depends on the sequence's seed and the token's index, and not on its batch."""

import hashlib
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from prelayer.engine.scheduler import Chunk
from prelayer.engine.sequence import Sequence


class Sampled(NamedTuple):
    """A step's tokens, on their way to the host."""

    sequences: list[Sequence]
    tokens: Tensor  # by each sequence's `row`
    copied: torch.cuda.Event | None


def sample(tokens: Tensor, logits: Tensor, chunks: list[Chunk]) -> Sampled:
    """Writes `tokens`, without a host-device sync. The host has all of each sequence's earlier tokens by now."""
    sequences = []
    for row, chunk in enumerate(chunks):
        if chunk.is_last:
            chunk.sequence.row = row
            sequences.append(chunk.sequence)
    torch.argmax(logits, 1, out=(tokens := tokens[: len(logits)]))
    drawing = [sequence for sequence in sequences if not sequence.sampling.is_greedy]
    for is_cut in (False, True):  # only a cut needs the sort
        if group := [s for s in drawing if is_cut == (s.sampling.top_p < 1 or s.sampling.top_k > 0)]:
            _draw(tokens, logits, group, is_cut)
    if tokens.is_cpu:
        return Sampled(sequences, tokens.clone(), None)
    return Sampled(sequences, tokens.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event())


def _uniform(sequence: Sequence) -> float:
    """In (0, 1]."""
    bits = hashlib.blake2b(struct.pack("<2Q", sequence.seed, len(sequence.answer.token_ids)), digest_size=4).digest()
    return (int.from_bytes(bits, "little") + 1) / 2**32


def _draw(tokens: Tensor, logits: Tensor, sequences: list[Sequence], is_cut: bool) -> None:
    """Temperature comes first, then top_k, then top_p, as in transformers."""
    rows = [(s.row, s.sampling.temperature, s.sampling.top_p, s.sampling.top_k, _uniform(s)) for s in sequences]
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
