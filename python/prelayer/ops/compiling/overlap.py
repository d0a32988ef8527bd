"""Which tensors may share an element. k and v that are interleaved in one buffer do not."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class _Bytes(NamedTuple):
    """`start + sum(i * stride for each axis)`, where each i is below its count. The last axis is an element's bytes."""

    start: int
    axes: tuple[tuple[int, int], ...]  # (stride, count), with the largest stride first

    @property
    def stop(self) -> int:
        return self.start + sum(stride * (count - 1) for stride, count in self.axes) + 1


def _bytes_of(offset: int, shape: Sequence[int], strides: Sequence[int], size: int) -> _Bytes:
    axes = [(stride * size, count) for stride, count in zip(strides, shape, strict=True)]
    return _Bytes(
        offset * size, tuple(sorted((axis for axis in [*axes, (1, size)] if axis[0] and axis[1] > 1), reverse=True))
    )


def _may_meet(a: _Bytes, b: _Bytes) -> bool:
    """True where in doubt. Two sets that are apart modulo their largest stride are apart."""
    if a.stop <= b.start or b.stop <= a.start:
        return False
    period = max((x.axes[0][0] for x in (a, b) if x.axes), default=1)
    a, b = (
        _Bytes(start, tuple(axis for axis in x.axes if axis[0] != period))
        for x, start in ((a, 0), (b, (b.start - a.start) % period))
    )
    if period == 1 or max(a.stop, b.stop - b.start) > period:
        return True
    return _may_meet(a, b) or _may_meet(a, b._replace(start=b.start - period))


@functools.lru_cache(1024)
def _groups_in(views: tuple[tuple[int, tuple[int, Sequence[int], Sequence[int], int]], ...]) -> list[list[int]]:
    spans = {i: _bytes_of(*view) for i, view in views if all(view[1])}
    group_of = {i: [i] for i in spans}
    for i, j in itertools.combinations(spans, 2):
        if group_of[i] is not group_of[j] and _may_meet(spans[i], spans[j]):
            joined = sorted(group_of[i] + group_of[j])
            group_of.update(dict.fromkeys(joined, joined))
    return [group for i, group in group_of.items() if len(group) > 1 and group[0] == i]


def overlapping(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Groups of indices. A tensor shares no element with any outside its group. A guard calls this at every step."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    if len(set(storages)) == len(storages):
        return []
    views = collections.defaultdict(list)
    for i, (storage, x) in enumerate(zip(storages, tensors, strict=True)):
        views[storage].append((i, (x.storage_offset(), x.shape, x.stride(), x.itemsize)))
    return sorted(group for each in views.values() if len(each) > 1 for group in _groups_in(tuple(each)))
