"""Stands in for a model's KV cache and its attention function, for one step."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from prelayer.integrations.transformers.generation.batch import Batch, Segment
from prelayer.integrations.transformers.generation.pager import CachedLayer, Pager
from prelayer.ops import attention as kernels
from prelayer.patching.cache import RotatingCache

NAME = "prelayer"  # it has no mask function, so a model builds no mask

_CURRENT: ContextVar[Any] = ContextVar("attention")


@contextmanager
def attending(function: Any) -> Iterator[None]:
    """Names what serves NAME. It cannot travel as a keyword, which some models do not pass on."""
    token = _CURRENT.set(function)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def attend(*arguments: Any, **more: Any) -> tuple[Tensor, None]:
    return _CURRENT.get()(*arguments, **more), None


AttentionInterface.register(NAME, attend)


class Layers(NamedTuple):
    """A model's calls of `cache.update` and of attention, in order, as the probe saw them."""

    cached: Sequence[CachedLayer]
    windows: Sequence[int]  # of each attention
    is_direct: bool  # each update's results go, as they are, to the one attention that follows
    fits_flash: bool


class StepAttention(RotatingCache):
    """The model calls `update` and then this object, layer after layer, with tensors of [1, heads, tokens, width]."""

    def __init__(self, layers: Layers, pager: Pager, batch: Batch, uses_flash: bool) -> None:
        self._layers, self._pager, self._batch, self._uses_flash = layers, pager, batch, uses_flash
        self._updates, self._windows = enumerate(layers.cached), iter(layers.windows)
        self._made: dict[object, Any] = {}  # what all layers of a window share

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Stores the gathered tokens' k and v, and returns all that those attend to."""
        index, layer = next(self._updates)
        batch, new = self._batch, (k[0].transpose(0, 1), v[0].transpose(0, 1))
        self._latest = index, *new
        if not batch.segments:
            self.rotate_(k, v)
            return k, v
        written, read = batch["written", layer.window], batch["read", layer.window]
        stores = self.waiting and not layer.window  # a window's ring is read before it is written
        is_stored = self.rotate_(k, v, (*self._pager.rows(index), written) if stores else None)
        k, v = (t[batch.num_paged :] for t in new)
        if not is_stored:
            k, v = self._pager.exchange(index, k, v, written[batch.num_paged :], read)
        elif len(read):
            k, v = (rows.index_select(0, read) for rows in self._pager.rows(index))
        return k.transpose(0, 1)[None], v.transpose(0, 1)[None]

    def __call__(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *_: Any,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **__: Any,
    ) -> Tensor:
        window, q = next(self._windows), q[0].transpose(0, 1)
        scoring = {"scale": q.size(-1) ** -0.5 if scaling is None else scaling, "softcap": softcap, "sinks": s_aux}
        if self._batch.segments:
            gathered = self._flash if self._uses_flash else self._by_segments
            out = gathered(q, k[0].transpose(0, 1), v[0].transpose(0, 1), window, scoring)
        else:
            out = q.new_empty(q.shape)
        if self._batch.num_paged:
            self._paged(out, q, window, scoring)
        return out[None]

    def _flash(self, q: Tensor, k: Tensor, v: Tensor, window: int, scoring: dict[str, Any]) -> Tensor:
        """The rows of paged tokens lie before the first sequence, and stay unwritten."""
        batch = self._batch
        if window not in self._made:
            starts = batch["starts"][batch.num_paged :].int(), batch["key starts", window].int()
            sides = zip(*((segment.queries, segment.keys) for segment in batch.segments[window]), strict=True)
            self._made[window] = starts, tuple(max(rows.stop - rows.start for rows in side) for side in sides)
        out = kernels.flash(q, k, v, *self._made[window], scale=scoring["scale"], causal=True, window=window)
        return out.contiguous()

    def _by_segments(self, q: Tensor, k: Tensor, v: Tensor, window: int, scoring: dict[str, Any]) -> Tensor:
        out = q.new_empty(*q.shape[:2], v.size(2))
        for segment in self._batch.segments[window]:
            inputs = q[segment.queries], k[segment.keys], v[segment.keys]
            if segment.is_singles:
                out[segment.queries] = kernels.last_tokens(*inputs, self._visible(window, segment), **scoring)
            else:
                out[segment.queries] = kernels.causal(*inputs, window, **scoring)
        return out

    def _visible(self, window: int, segment: Segment) -> Tensor:
        if (name := (window, segment.keys.start)) not in self._made:
            counts = self._batch["key counts", window][segment.queries]
            length = (segment.keys.stop - segment.keys.start) // len(counts)
            self._made[name] = torch.arange(length, device=counts.device) < counts[:, None]
        visible: Tensor = self._made[name]
        return visible

    def _paged(self, out: Tensor, q: Tensor, window: int, scoring: dict[str, Any]) -> None:
        batch, (index, k, v), count = self._batch, self._latest, self._batch.num_paged
        pages, table, pasts = self._pager.pages(index), batch["table", window].view(count, -1), batch["pasts"]
        package = self._uses_flash and not window and kernels.flash_attn()
        if not package or self._pager.page_size % kernels.FLASH_ATTN_PAGE:
            _paged_decode()(out, q, k, v, pages, table, pasts, window=window, **scoring)
            return
        if "flash-attn" not in self._made:  # padding stores its token in block 1, which the cache keeps for that
            table = torch.where(pasts[:, None] < 0, 1, table)
            self._made["flash-attn"] = {"cache_seqlens": pasts.clamp(min=0).int(), "block_table": table.int()}
        q, k, v = (t[:count, None] for t in (q, k, v))
        out[:count, None] = package.flash_attn_with_kvcache(
            q, *pages, k, v, softmax_scale=scoring["scale"], **self._made["flash-attn"]
        )


@functools.cache
def _paged_decode() -> Any:
    """Triton is imported only by a job that pages."""
    from prelayer.integrations.transformers.generation.paged_decode import paged_decode

    return paged_decode
