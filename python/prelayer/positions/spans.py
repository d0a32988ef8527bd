"""Position spans as the kernels read them. csrc/span.h draws the encoding."""

import array
import itertools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from prelayer import _host

ONE_ROW = 2**31 - 1  # the width of text


class Spans(NamedTuple):
    fractional: bool
    num_spans: int
    end: int  # tokens from here on are at index + delta
    delta: int  # float32 bits if fractional
    words: bytes


def to_word(value: int | float) -> int:
    """An int as it is, a float as the bits of a float32."""
    return value if isinstance(value, int) else int(struct.unpack("i", struct.pack("f", value))[0])


def from_word(word: int, fractional: bool) -> int | float:
    return float(struct.unpack("f", struct.pack("i", word))[0]) if fractional else word


def compress(dense: Tensor, delta: int | float) -> Spans:
    """`dense` is [dims, n] on the CPU: float32 with a float delta, or int64 within the range of int32."""
    dense = dense.contiguous()
    num_dims, num_tokens = dense.shape
    return Spans(*_host.compress(dense.data_ptr(), num_dims, num_tokens, dense.is_floating_point(), to_word(delta)))


def expand(spans: Spans, num_dims: int, start: int, stop: int) -> Tensor:
    dtype = torch.float32 if spans.fractional else torch.int64
    dense = torch.empty(num_dims, stop - start, dtype=dtype, device="cpu")
    _host.expand(spans, num_dims, start, stop, dense.data_ptr(), stop - start)
    return dense


def extents(spans: Spans, num_dims: int, num_tokens: int) -> list[tuple[int, int, int | None]]:
    words, count = array.array("i", spans.words), spans.num_spans
    pool = count * (2 + num_dims)
    widths = [words[pool + shape] for shape in words[count : pool : 1 + num_dims]]
    edges = zip(itertools.pairwise([*words[:count], spans.end, num_tokens]), [*widths, ONE_ROW], strict=True)
    return [(start, stop, width if 0 < width < ONE_ROW else None) for (start, stop), width in edges if start < stop]
