"""Gives each sequence a block table for each kind of layer.

    tokens          | 0 .. 15 | 16 .. 31 | 32 .. 47 | 48 ..
    full attention  |    7    |    2     |    9     |   4
    window of 20    |  null   |    5     |    1     |   3       each kind has a pool of its own

A block that is given back may be taken at once, since the steps that still read it are queued before any that writes.
"""

import itertools
from array import array

from prelayer.engine.cache.pool import NULL_BLOCK, BlockPool
from prelayer.engine.cache.sizing import Sizes
from prelayer.engine.sequence import Sequence


class BlockManager:
    def __init__(self, sizes: Sizes) -> None:
        self._block_size, self._max_step_tokens = sizes.block_size, sizes.max_step_tokens
        max_idle = sizes.max_idle_tokens // sizes.block_size
        self.pools = {spec: BlockPool(count, max_idle) for spec, count in sizes.num_blocks.items()}

    def admit(self, sequence: Sequence, reserve: int) -> bool:
        """Gives it its longest cached prefix. False unless its other tokens fit too, with `reserve` blocks to spare."""
        size, keys = self._block_size, sequence.prompt.block_keys
        count = self._num_cached(keys[: (sequence.num_tokens - 1) // size])  # the last token must run, for its logits
        sequence.num_computed = count * size
        for spec, pool in self.pools.items():
            first = spec.first_seen(count * size) // size
            sequence.block_tables[spec.window] = array(
                "q", [NULL_BLOCK] * first + [*map(pool.share, keys[first:count])]
            )
        for spec, pool in self.pools.items():
            wanted = spec.max_blocks(sequence.num_tokens - count * size, 1, self._max_step_tokens, size)
            if reserve and wanted + reserve > pool.num_free:
                self.free(sequence)
                return False
        return True

    def grow(self, sequence: Sequence, stop: int) -> bool:
        """Makes room up to `stop`, and lets others share the prompt's full blocks. False if there is no room."""
        size, start, keys = self._block_size, sequence.num_computed, sequence.prompt.block_keys
        if start % size and start // size == stop // size:  # as in most decoding steps
            return True
        for spec, pool in self.pools.items():
            table, needed = sequence.block_tables[spec.window], spec.blocks_for(start, stop, size)
            for index in itertools.takewhile(table.__getitem__, reversed(range(min(needed.start, len(table))))):
                pool.release(table[index])
                table[index] = NULL_BLOCK
            if needed.stop - len(table) > pool.num_free:
                return False
            table.extend(pool.take() for _ in range(len(table), needed.stop))
        for spec, pool in self.pools.items():
            for index in range(start // size, min(stop // size, len(keys))):
                pool.publish(keys[index], sequence.block_tables[spec.window][index])
        return True

    def free(self, sequence: Sequence) -> None:
        for spec, pool in self.pools.items():
            for block in filter(
                None, reversed(sequence.block_tables.pop(spec.window))
            ):  # so a prefix outlasts its tail
                pool.release(block)
        sequence.num_computed = 0

    def _num_cached(self, keys: list[bytes]) -> int:
        """The most leading blocks that can be skipped: each kind of layer must still have all that it would read."""
        size, fits = self._block_size, [True] * len(keys)
        for spec, pool in self.pools.items():
            missing = -1
            for index, key in enumerate(keys):
                missing = missing if key in pool.cached else index
                fits[index] &= missing < spec.first_seen((index + 1) * size) // size
        return max(itertools.compress(itertools.count(1), fits), default=0)
