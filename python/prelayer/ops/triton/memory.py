"""Memory as the kernels see it: int64 addresses and strides in bytes, as in csrc/common.h.

No integer argument is specialised on, so that a new size, stride or index type compiles nothing.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from prelayer.ops.tables import DTYPE_CODES, Record

FLOAT_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
FLOAT32, FLOAT16, BFLOAT16, INT32, INT64 = map(tl.constexpr, DTYPE_CODES.values())


def offsets(record: Record, *fields: str) -> list[tl.constexpr]:
    """A kernel can read a global only if it is a constexpr."""
    return [tl.constexpr(record.offsets[field]) for field in fields]


def kernel(function: Callable[..., None]) -> Any:
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is tl.int64])


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton's interpreter takes CPU tensors."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def strided(tensor: Tensor) -> tuple[int, ...]:
    """The address, then the stride of each axis; 0 for an axis of size 1, whose stride means nothing."""
    size = tensor.element_size()
    return tensor.data_ptr(), *(size * step * (n > 1) for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def is_aligned(tensor: Tensor) -> bool:
    """Whether every row is contiguous and starts on 16 bytes."""
    *starts, gap = strided(tensor)
    return gap == tensor.element_size() and not any(start % 16 for start in starts)


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def read32(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer(address, tl.int32), mask, 0).to(tl.int64)


@triton.jit
def read64(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer(address, tl.int64), mask, 0)


@triton.jit
def read_index(vector: tl.tuple, i: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`vector` is (address, stride, dtype code)."""
    address = vector[0] + i * vector[1]
    return read64(address, mask) if vector[2] == INT64 else read32(address, mask)


@triton.jit
def anywhere(condition: tl.tensor) -> tl.tensor:
    return tl.max(condition.to(tl.int32)) != 0


@triton.jit
def last_at_most(keys: tl.tuple, count: tl.tensor, value: tl.tensor) -> tl.tensor:
    """The last i below `count` whose key is at most `value`, or 0. `keys` is an ascending vector."""
    first = tl.zeros_like(value)
    count += first
    while anywhere(count > 1):
        half = count >> 1
        first += tl.where(read_index(keys, first + half, half > 0) <= value, half, 0)
        count -= half
    return first


@triton.jit
def aligned(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Tells the compiler that the addresses are multiples of 16, so that it moves whole vectors."""
    return tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(dtype)), 16)


@triton.jit
def channels_of(
    heads: tl.tensor, gaps: tl.tensor, channel: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Pointers [heads, channels]. ALIGNED heads start on 16 bytes and have contiguous channels."""
    if ALIGNED:
        return aligned(heads, DTYPE)[:, None] + channel[None, :]
    else:
        return pointer(heads[:, None] + gaps[:, None] * channel[None, :], DTYPE)
