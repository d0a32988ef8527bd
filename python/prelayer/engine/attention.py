"""Stands in for a model's KV cache and its attention function, for one step."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from prelayer.engine.cache.specs import AttentionSpec
from prelayer.engine.metadata import Segment
from prelayer.engine.model.kernels import why_no_triton
from prelayer.engine.recurrent import StepStates
from prelayer.ops import attention
from prelayer.ops.paged import paged_decode_
from prelayer.patching.cache import RotatingCache

NAME = "prelayer"  # it has no mask function, so a model builds no mask

_CURRENT: ContextVar[Callable[..., Tensor]] = ContextVar("attention")


@contextmanager
def attending(function: Callable[..., Tensor]) -> Iterator[None]:
    """Names what serves NAME. It cannot travel as a keyword, which some models do not pass on."""
    token = _CURRENT.set(function)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def attend(*arguments: object, **more: object) -> tuple[Tensor, None]:
    return _CURRENT.get()(*arguments, **more), None


AttentionInterface.register(NAME, attend)


class Layers(NamedTuple):
    """A model's calls of `cache.update` and of attention, in order, as the probe saw them."""

    specs: Sequence[AttentionSpec]  # of each update
    windows: Sequence[int]  # of each attention
    is_direct: bool  # each update's results go, as they are, to the one attention that follows
    fits_flash: bool

    def are_paged(self, device: torch.device) -> bool:
        return self.is_direct and not why_no_triton(device)


class LayerCache(NamedTuple):
    """Two views of a layer's keys and values."""

    by_block: Sequence[Tensor]  # [blocks, block size, heads, width]
    by_slot: Sequence[Tensor]  # [slots, heads, width]


class _Scoring(TypedDict):
    scale: float
    softcap: float
    sinks: Tensor | None


class StepAttention(RotatingCache):
    """The model calls `update` and then this object, layer after layer, with tensors of [1, heads, tokens, width]."""

    def __init__(self, layers: Layers, caches: Sequence[LayerCache], states: StepStates, uses_flash: bool) -> None:
        self.states, self._step, self._uses_flash = states, states.step, uses_flash
        self._updates, self._windows = zip(layers.specs, caches, strict=True), iter(layers.windows)
        self._shared: dict[Hashable, Tensor] = {}  # what all layers of a window need

    def __repr__(self) -> str:
        """With no address, so that a warning which shows it is given once, and not at every step."""
        return "<prelayer's KV cache>"

    def update(self, k: Tensor, v: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        """Stores the gathered tokens' k and v, and returns all that those attend to."""
        spec, cache = next(self._updates)
        step, new = self._step, (k[0].transpose(0, 1), v[0].transpose(0, 1))
        self._latest = *new, *cache.by_block
        if not step.segments:
            self.rotate_(k, v)
            return k, v
        slot_mapping, gathered = step["slot_mapping", spec.window], step["gathered", spec.window]
        if not self.rotate_(k, v, (cache.by_slot[0], cache.by_slot[1], slot_mapping)):
            for stored, tensor in zip(cache.by_slot, new, strict=True):
                stored.index_copy_(0, slot_mapping[step.num_paged :], tensor[step.num_paged :])
        if len(gathered):
            k, v = (stored.index_select(0, gathered) for stored in cache.by_slot)
        else:
            k, v = (tensor[step.num_paged :] for tensor in new)
        return k.transpose(0, 1)[None], v.transpose(0, 1)[None]

    def __call__(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *_: object,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **__: object,
    ) -> Tensor:
        step, window, q = self._step, next(self._windows), q[0].transpose(0, 1)
        scoring = _Scoring(
            scale=q.size(-1) ** -0.5 if scaling is None else scaling, softcap=softcap or 0.0, sinks=s_aux
        )
        if step.segments:
            k, v = k[0].transpose(0, 1), v[0].transpose(0, 1)
            out = (self._flash if self._uses_flash else self._by_segments)(q, k, v, window, scoring)
            if step.bidirectional.get(window):
                self._attend_bidirectional_(out, q, k, v, window, scoring)
        else:
            out = q.new_empty(q.shape)
        if step.num_paged:
            block_table = step["block_table", window].view(step.num_paged, -1)
            paged_decode_(out, q, *self._latest, block_table, step["cache_seqlens"], window=window, **scoring)
        return out[None]

    def _flash(self, q: Tensor, k: Tensor, v: Tensor, window: int, scoring: _Scoring) -> Tensor:
        """The rows of paged tokens lie before the first sequence, and stay unwritten."""
        step, shared = self._step, self._shared
        if window not in shared:
            shared["q"], shared[window] = (
                step["cu_seqlens_q"][step.num_paged :].int(),
                step["cu_seqlens_k", window].int(),
            )
        sizes = (shared["q"], shared[window]), _longest(step.segments[window])
        return attention.flash(q, k, v, *sizes, scale=scoring["scale"], causal=True, window=window).contiguous()

    def _by_segments(self, q: Tensor, k: Tensor, v: Tensor, window: int, scoring: _Scoring) -> Tensor:
        out = q.new_empty(*q.shape[:2], v.size(2))
        for segment in self._step.segments[window]:
            inputs = q[segment.queries], k[segment.keys], v[segment.keys]
            if segment.is_decode:
                out[segment.queries] = attention.last_tokens(*inputs, self._visible(window, segment), **scoring)
            else:
                out[segment.queries] = attention.causal(*inputs, window, **scoring)
        return out

    def _attend_bidirectional_(
        self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, window: int, scoring: _Scoring
    ) -> None:
        step, spans = self._step, self._step.bidirectional[window]
        if not self._uses_flash:
            for queries, keys, _ in spans:
                out[queries] = attention.causal(q[queries], k[keys], v[keys], window, sees_ahead=True, **scoring)
            return
        rows, seen = step["bidirectional", "q", window], step["bidirectional", "k", window]
        cu_seqlens = (
            step["bidirectional cu_seqlens", "q", window].int(),
            step["bidirectional cu_seqlens", "k", window].int(),
        )
        sizes = cu_seqlens, _longest(spans)
        out[rows] = attention.flash(
            q[rows], k[seen], v[seen], *sizes, scale=scoring["scale"], causal=False, window=window
        )

    def _visible(self, window: int, segment: Segment) -> Tensor:
        if (name := (window, segment.keys.start)) not in self._shared:
            counts = self._step["seqlens_k", window][segment.queries]
            length = (segment.keys.stop - segment.keys.start) // len(counts)
            self._shared[name] = torch.arange(length, device=counts.device) < counts[:, None]
        return self._shared[name]


def _longest(segments: list[Segment]) -> tuple[int, int]:
    return max(s.queries.stop - s.queries.start for s in segments), max(s.keys.stop - s.keys.start for s in segments)
