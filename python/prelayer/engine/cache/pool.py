"""Counts who holds each block, and keeps the blocks of prompts for as long as nothing needs their room."""

from collections import OrderedDict

NULL_BLOCK = 0  # stands in a block table for a block that was given back


class BlockPool:
    """Blocks 1 to `num_blocks`. Once `max_idle` unheld ones keep a prefix, those are reused before an untouched one."""

    def __init__(self, num_blocks: int, max_idle: int) -> None:
        self.num_blocks, self._max_idle = num_blocks, max_idle
        self.cached: dict[bytes, int] = {}  # by block key
        self._keys: dict[int, bytes] = {}
        self._ref_counts: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, the longest so first
        self._empty: list[int] = []
        self._num_touched = 0

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._ref_counts)

    def take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._num_touched < self.num_blocks and len(self._idle) <= self._max_idle:
            block = self._num_touched = self._num_touched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self.cached[self._keys.pop(block)]
        self._ref_counts[block] = 1
        return block

    def share(self, key: bytes) -> int:
        block = self.cached[key]
        self._idle.pop(block, None)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1
        return block

    def publish(self, key: bytes, block: int) -> None:
        if key not in self.cached:
            self.cached[key], self._keys[block] = block, key

    def release(self, block: int) -> None:
        if count := self._ref_counts.pop(block) - 1:
            self._ref_counts[block] = count
        elif block in self._keys:
            self._idle[block] = None
        else:
            self._empty.append(block)
