"""The content hash of embedding rows. docs/adapters.md gives the encoding, which stored keys depend on."""

import ctypes
import hashlib
import struct
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

DIGEST_SIZE = 32


class _Hashed(NamedTuple):
    stamp: tuple[Any, ...]
    digests: bytes


# By tensor object, and weakly: an entry dies with its tensor, so memory that is reused finds none.
_HASHED = WeakIdKeyDictionary()


def hash_once(rows: Tensor, host_copy: Tensor | None = None) -> Tensor:
    """Makes `row_digests` remember its answer for `rows` until they change. Returns `rows`.

    `rows` is contiguous, and was made outside inference mode, where tensors do not count their changes. With
    `host_copy`, a GPU tensor is hashed now from that, and never has to be read back.
    """
    _HASHED[rows] = None if host_copy is None or rows.is_cpu else _Hashed(_stamp(rows), row_digests(host_copy))
    return rows


def row_digests(rows: Tensor) -> bytes:
    """The SHA-256 of each row of [n, hidden], end to end."""
    if rows not in _HASHED:
        return _hash_rows(rows)
    hashed, stamp = _HASHED[rows], _stamp(rows)
    if hashed is None or hashed.stamp != stamp:
        _HASHED[rows] = hashed = _Hashed(stamp, _hash_rows(rows))
    digests: bytes = hashed.digests
    return digests


def _stamp(rows: Tensor) -> tuple[Any, ...]:
    # Writes through .data or NumPy go uncounted. On the host, comparing every byte costs little and finds them.
    change = _host_bytes(rows) if rows.is_cpu else (rows._version, rows.data_ptr(), rows.stride())
    return rows.dtype, rows.shape, change


def _host_bytes(rows: Tensor) -> bytes:
    dense = rows.detach().cpu().resolve_neg().contiguous()
    return bytes((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))


def _hash_rows(rows: Tensor) -> bytes:
    dtype = str(rows.dtype).removeprefix("torch.").encode()
    header = b"R" + struct.pack("<B", len(dtype)) + dtype
    data, size = _host_bytes(rows), rows.size(1) * rows.element_size()
    return b"".join([hashlib.sha256(header + data[i : i + size]).digest() for i in range(0, len(data), size)])
