"""Checks a request's embedding rows, and borrows or copies them."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from prelayer import _host
from prelayer._checks import INT32_MAX, bounded, show
from prelayer._torch import is_fake, is_of_parameter
from prelayer.ops.tables import ROW_SPAN
from prelayer.positions.items import Ranges
from prelayer.state.admission import Admission

ROW_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def checked_dtype(name: str, dtype: Any) -> torch.dtype:
    if not isinstance(dtype, torch.dtype) or dtype not in ROW_DTYPES:
        raise TypeError(f"{name} must be float32, float16 or bfloat16, got {show(dtype)}")
    return dtype


def check_rows(name: str, rows: Any, hidden_size: int) -> None:
    if not isinstance(rows, Tensor):
        raise TypeError(f"{name} must be a tensor, got {show(rows)}")
    if not rows.is_floating_point():
        raise TypeError(f"{name} must have a float dtype, got {rows.dtype}")
    if is_fake(rows):
        raise TypeError(f"{name} must have real memory, got a fake tensor")
    if rows.layout != torch.strided or rows.is_nested or not (rows.is_cpu or rows.is_cuda):
        raise TypeError(f"{name} must be a dense CPU or CUDA tensor, got {rows.layout} on device '{rows.device}'")
    if len(shape := rows.shape) != 2 or shape[1] != hidden_size:
        raise ValueError(f"{name} must have shape [n, {hidden_size}], got {list(shape)}")
    if shape[0] > INT32_MAX:
        raise ValueError(f"{name} must have at most {INT32_MAX} rows, got {shape[0]}")


def placed_rows(rows: Any, hidden_size: int) -> list[tuple[int, Tensor, str]]:
    """(offset, tensor, its name for errors) of each non-empty item, by offset."""
    if type(rows) in (tuple, list) and not rows:
        return []
    if not isinstance(rows, Iterable) or isinstance(rows, Tensor):
        raise TypeError(f"rows must be a list of (offset, tensor) pairs, got {type(rows).__name__}")
    placed = []
    for i, item in enumerate(rows):
        name = f"rows[{i}]"
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise TypeError(f"{name} must be an (offset, tensor) pair, got {show(item)}")
        offset, tensor = item
        check_rows(name, tensor, hidden_size)
        offset = bounded(f"the offset of {name}", offset, 0, INT32_MAX - (count := tensor.size(0)))
        if count:
            placed.append((offset, tensor, name))
    placed.sort(key=lambda item: item[0])
    for (offset, tensor, name), (next_offset, _, next_name) in itertools.pairwise(placed):
        if offset + tensor.size(0) > next_offset:
            raise ValueError(
                f"{name} ({tensor.size(0)} rows at offset {offset}) overlaps {next_name} at offset {next_offset}"
            )
    return placed


def resident(
    admission: Admission, name: str, rows: Tensor, device: torch.device, dtype: torch.dtype, copy: bool
) -> Tensor:
    """`rows` where the kernels can read them. The result holds its storage whatever becomes of `rows`."""
    copy = copy or is_of_parameter(rows)  # whose data module.to and FSDP move
    if rows.requires_grad and torch.is_grad_enabled() and not copy:
        raise ValueError(f"{name} needs gradients, which a state cannot give: detach it, or use torch.no_grad()")
    readable = type(rows) is Tensor and (rows.stride(1) == 1 or rows.size(1) == 1) and not rows.is_neg()
    if copy or not readable or rows.device != device or rows.dtype != dtype:
        return admission.copy(rows, dtype)
    return admission.share(rows.detach())


def span_of(rows: Tensor, offset: int) -> bytes:
    return ROW_SPAN.pack(offset, offset + rows.shape[0], rows.data_ptr(), rows.stride()[0] * rows.itemsize)


def uncovered(media: Ranges, placed: list[tuple[int, Tensor, str]]) -> list[tuple[int, int]]:
    """(start, stop) of the media tokens that no rows cover. Both arguments ascend."""
    gaps, i = [], 0
    for start, stop in media:
        while start < stop and i < len(placed) and (offset := placed[i][0]) < stop:
            if offset > start:
                gaps.append((start, offset))
            start = max(start, end := offset + placed[i][1].size(0))
            i += end <= stop
        if start < stop:
            gaps.append((start, stop))
    return gaps


def unmasked_spans(rows: Tensor, mask: Tensor) -> bytes:
    """A packed span for each run of rows where the mask is false."""
    _, count, address, stride = ROW_SPAN.unpack_from(span_of(rows, 0))
    return _host.unmasked_spans(mask.data_ptr(), count, address, stride)
