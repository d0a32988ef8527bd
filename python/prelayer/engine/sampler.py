"""Picks tokens from logits. A draw depends on the sequence's seed and the token's index, and not on its batch."""

from __future__ import annotations

import hashlib
import itertools
import math
import operator
import struct
from array import array
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from prelayer.engine.model.kernels import why_no_triton
from prelayer.engine.penalties import Penalties
from prelayer.engine.scheduler import Chunk
from prelayer.engine.sequence import Sequence
from prelayer.engine.structured import consume, masked
from prelayer.ops.draw import draw, draw_in_torch, needs_sort

_SETTINGS = operator.attrgetter("temperature", "top_k", "top_p", "min_p")
_LOWEST = -9999.0  # JSON has no infinity


class Sampled(NamedTuple):
    """A step's tokens on their way to the host. Each tensor has an entry for each sequence's `row`."""

    sequences: list[Sequence]
    tokens: Tensor
    highest: Tensor  # of the scores. If it is not finite, neither were the logits, or a grammar allowed nothing
    logprobs: tuple[Tensor, ...]  # if any are wanted: ids and values, of the token and then of the top ones
    copied: torch.cuda.Event | None

    def read(self) -> Iterator[tuple[Sequence, int | None]]:
        """Waits for the step, and notes log-probabilities in the sequences. A token of None is none to be had."""
        if self.copied is not None:
            self.copied.synchronize()
        tokens, highest, *logprobs = (tensor.tolist() for tensor in (self.tokens, self.highest, *self.logprobs))
        if ahead := {s.guide: tokens[s.row] for s in self.sequences if s.guide and math.isfinite(highest[s.row])}:
            consume(ahead)
        for sequence in self.sequences:
            row, count, entries = sequence.row, sequence.num_top_logprobs, sequence.choice.logprobs
            if entries is not None and count is not None and sequence.detokenizer and not sequence.choice.finish_reason:
                entry = sequence.detokenizer.vocabulary.entry(logprobs[0][row][: 1 + count], logprobs[1][row])
                entries[len(sequence.choice.token_ids) :] = [entry]
            yield sequence, tokens[row] if math.isfinite(highest[row]) else None


def sample(tokens: Tensor, logits: Tensor, chunks: list[Chunk]) -> Sampled:
    """Writes `tokens`, without a host-device sync. The host has all of each sequence's earlier tokens by now."""
    sequences = []
    for row, chunk in enumerate(chunks):
        if chunk.is_last and not chunk.sequence.choice.finish_reason:
            chunk.sequence.row = row
            sequences.append(chunk.sequence)
    scores, tokens = _scores(logits, sequences), tokens[: len(logits)]
    highest = torch.max(scores, 1, out=(scores.new_empty(len(scores)), tokens)).values
    if drawing := [sequence for sequence in sequences if not sequence.sampling.is_greedy]:
        _draw_(tokens, scores, drawing)
    results = [tokens, highest]
    if counts := [sequence.num_top_logprobs for sequence in sequences if sequence.num_top_logprobs is not None]:
        ids = torch.cat([tokens[:, None], logits.topk(min(max(counts), logits.size(1))).indices], 1)
        results += ids, logits.log_softmax(1, dtype=torch.float32).gather(1, ids).clamp_(min=_LOWEST)
    tokens, highest, *logprobs = (tensor.to("cpu", non_blocking=True, copy=True) for tensor in results)
    copied = torch.cuda.current_stream().record_event() if logits.is_cuda else None
    return Sampled(sequences, tokens, highest, tuple(logprobs), copied)


def _scores(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """The logits after penalties and constraints. They themselves stay as they are."""
    if penalties := {sequence.row: sequence.penalties for sequence in sequences if sequence.penalties}:
        logits = _penalized(logits, penalties)
    guides = {sequence.row: sequence.guide for sequence in sequences if sequence.guide}
    return masked(logits, guides) if guides else logits


def _penalized(logits: Tensor, penalties: dict[int, Penalties]) -> Tensor:
    scores = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    flat = scores.view(-1)
    _add_(scores, [(row, changes) for row, own in penalties.items() for changes in own.biases() if changes])
    if repeated := [(row, own.repeated, own.repetition_penalty) for row, own in penalties.items() if own.repeated]:
        rows, ids, factors = zip(*repeated, strict=True)
        index, factor = _sent(scores, rows, ids, np.repeat(factors, [*map(len, ids)]))
        values = flat[index]
        flat[index] = torch.where(values < 0, values * factor, values / factor)
    _add_(scores, [(row, changes) for row, own in penalties.items() for changes in own.costs() if changes])
    for row, own in penalties.items():
        own.apply_rare_(scores, row)
    return scores


def _add_(scores: Tensor, changes: list[tuple[int, dict[int, float]]]) -> None:
    if changes:
        rows, tables = zip(*changes, strict=True)
        values = np.fromiter(itertools.chain.from_iterable(map(dict.values, tables)), np.float32)
        scores.view(-1).index_add_(0, *_sent(scores, rows, [array("q", table) for table in tables], values))


def _sent(scores: Tensor, rows: Iterable[int], ids: Collection[array[int]], values: ArrayLike) -> tuple[Tensor, Tensor]:
    """Each id's index in the flat scores, and its value, on their device."""
    index = np.frombuffer(b"".join(ids), np.int64) + np.repeat(
        np.fromiter(rows, np.int64), [*map(len, ids)]
    ) * scores.size(1)
    return _on(scores, index), _on(scores, np.asarray(values, np.float32))


def _on(like: Tensor, values: NDArray[np.number]) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else tensor


def _uniform(sequence: Sequence) -> float:
    """In (0, 1]."""
    bits = hashlib.blake2b(struct.pack("<2Q", sequence.seed, len(sequence.choice.token_ids)), digest_size=4).digest()
    return (int.from_bytes(bits, "little") + 1) / 2**32


def _draw_(tokens: Tensor, scores: Tensor, sequences: list[Sequence]) -> None:
    rows = _on(scores, np.array([sequence.row for sequence in sequences]))
    settings = np.array([(*_SETTINGS(sequence.sampling), _uniform(sequence)) for sequence in sequences], np.float64)
    if scores.is_cuda and why_no_triton(scores.device):
        tokens[rows] = draw_in_torch(scores, rows, _on(scores, settings), needs_sort(torch.from_numpy(settings)))
    else:
        tokens[rows] = draw(scores, rows, _on(scores, settings))
