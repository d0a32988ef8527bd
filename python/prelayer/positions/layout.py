"""The rotary positions of one prompt."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from prelayer import _host
from prelayer._checks import INT32_MAX, bounded
from prelayer.positions.dense import checked_delta, checked_positions
from prelayer.positions.spans import MAX_DIMS, Spans, compress, expand

_PICKLE_VERSION = 1
_TEXT = Spans(False, 0, 0, 0, b"")


class Layout:
    """The position of every token of a prompt, and of all that follow it, on each axis.

    Its size grows with the number of media items, not of tokens. It is immutable, picklable, and equal to
    any layout with the same values. Make one with `text` or `from_dense`.
    """

    __slots__ = ("_spans", "delta", "num_dims", "num_tokens")

    num_dims: int
    num_tokens: int
    delta: int | float  # a generated token at index n is at n + delta
    _spans: Spans

    def __init__(self) -> None:
        raise TypeError("make a Layout with Layout.text or Layout.from_dense")

    @classmethod
    def _of(cls, num_dims: int, num_tokens: int, delta: int | float, spans: Spans) -> Layout:
        layout = object.__new__(cls)
        assign = object.__setattr__
        assign(layout, "num_dims", num_dims)
        assign(layout, "num_tokens", num_tokens)
        assign(layout, "delta", delta)
        assign(layout, "_spans", spans)
        return layout

    @classmethod
    def text(cls, num_tokens: int, num_dims: int = 3) -> Layout:
        """Token i is at i on every axis."""
        return cls._of(bounded("num_dims", num_dims, 1, MAX_DIMS), bounded("num_tokens", num_tokens, 0), 0, _TEXT)

    @classmethod
    def from_dense(cls, positions: Any, delta: Any = None) -> Layout:
        """Compresses [dims, n] positions without loss. `delta` defaults to the largest value + 1 - n."""
        dense = checked_positions(positions)
        num_dims, num_tokens = dense.shape
        if delta is None:
            delta = dense.max() + 1 - num_tokens if num_tokens else 0
        delta = checked_delta(delta, dense.is_floating_point())
        return cls._of(num_dims, num_tokens, delta, compress(dense, delta))

    @property
    def dtype(self) -> torch.dtype:
        """int64, or float32 where positions may be fractional."""
        return torch.float32 if self._spans.fractional else torch.int64

    @property
    def num_spans(self) -> int:
        """How many spans are stored. The open-ended text that closes every layout is not counted."""
        return self._spans.num_spans

    def dense(self, start: int = 0, stop: int | None = None) -> Tensor:
        """[dims, stop - start] on the CPU. `stop` defaults to the prompt's end, and may lie past it."""
        stop = self.num_tokens if stop is None else bounded("stop", stop, 0, 2**62)
        return expand(self._spans, self.num_dims, bounded("start", start, 0, stop), stop)

    def after_text(self, num_tokens: int) -> Layout:
        """This prompt behind `num_tokens` text or virtual tokens."""
        count = bounded("num_tokens", num_tokens, 0, INT32_MAX - self.num_tokens)
        text = torch.arange(count, dtype=self.dtype, device="cpu").expand(self.num_dims, count)
        return Layout.from_dense(torch.cat([text, self.dense() + count], dim=1), self.delta)

    def truncated(self) -> Layout:
        """Fractional positions cut to whole ones."""
        if not self._spans.fractional:
            return self
        return Layout.from_dense(self.dense().long(), math.floor(self.delta))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        if self._key() != other._key():
            return False
        # The same values can be cut into spans in more than one way.
        stop = max(self._spans.end, other._spans.end) + 1
        return self._spans == other._spans or torch.equal(self.dense(0, stop), other.dense(0, stop))

    def _key(self) -> tuple[int, int, int | float, bool]:
        return self.num_dims, self.num_tokens, self.delta, self._spans.fractional

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return (
            f"Layout(num_dims={self.num_dims}, num_tokens={self.num_tokens}, delta={self.delta}, "
            f"num_spans={self.num_spans})"
        )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a Layout is immutable; cannot set {name}")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a Layout is immutable; cannot delete {name}")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (_PICKLE_VERSION, self.num_dims, self.num_tokens, self.delta, tuple(self._spans))


def _unpickle(version: int, *fields: Any) -> Layout:
    """Stored pickles name this function: it keeps its name, its module and every version it has read."""
    if version != _PICKLE_VERSION:
        raise ValueError(f"this Layout was pickled in format {version}, which needs a newer prelayer")
    num_dims, num_tokens, delta, encoded = fields
    spans = Spans(*encoded)
    if not _host.is_well_formed(spans, bounded("num_dims", num_dims, 1, MAX_DIMS)):
        raise ValueError("this pickled Layout is damaged: its spans point outside their data")
    return Layout._of(num_dims, bounded("num_tokens", num_tokens, 0), delta, spans)
