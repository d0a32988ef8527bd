"""The bytes of a pointer table's header and of a position entry. csrc/tables.h has the same layouts."""

import struct

import torch

from prelayer.ops.loading import DTYPE_CODES, STAMP
from prelayer.positions.spans import Spans

_HEADER = struct.Struct("=iiiiq8x")  # faults, width, dtype, max_model_len, stamp, bad slot
_ENTRY = struct.Struct("=4xiiiiiQ")  # faults, tokens, fractional, spans, end, delta, address

ENTRY_SIZE = _ENTRY.size  # which is the header's size too
DELTA_WORD = 5


def pack_header(width: int, dtype: torch.dtype, max_model_len: int) -> bytes:
    return _HEADER.pack(0, width, DTYPE_CODES[dtype], max_model_len, STAMP)


def pack_entry(num_tokens: int, spans: Spans, address: int) -> bytes:
    """`address` is where the device holds `spans.words`."""
    return _ENTRY.pack(num_tokens, *spans[:4], address)
