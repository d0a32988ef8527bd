"""What each kind of layer keeps of a sequence. The block manager and the sizing know layers only by these methods."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """Keeps two tensors for every token: keys and values or, in latent attention, the latent and its rotary part.

    Equal specs share a block table, whatever their shapes.
    """

    shapes: tuple[tuple[int, int], ...] = dataclasses.field(default=(), compare=False)  # heads, head size

    @property
    def window(self) -> int:
        """How many tokens a query sees. 0 is all."""
        return 0

    @property
    def token_size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def first_seen(self, position: int) -> int:
        return max(position + 1 - self.window, 0) if self.window else 0

    def blocks_for(self, start: int, stop: int, block_size: int) -> range:
        """The entries of a sequence's block table that computing these tokens reads or writes."""
        return range(self.first_seen(start) // block_size, -(-stop // block_size))

    def max_blocks(self, num_tokens: int, num_sequences: int, max_batch_tokens: int, block_size: int) -> int:
        """The most blocks that sequences of `num_tokens` in all can use at once."""
        return -(-num_tokens // block_size)

    def allocate(self, num_blocks: int, block_size: int, like: Tensor) -> tuple[Tensor, ...]:
        """Left unwritten, so that a CPU's pages are taken as tokens come. Block 0 is zeros, which pad keys."""
        tensors = tuple(like.new_empty(1 + num_blocks, block_size, *shape) for shape in self.shapes)
        for tensor in tensors:
            tensor[0].zero_()
        return tensors


@dataclasses.dataclass(frozen=True)
class SlidingWindowSpec(AttentionSpec):
    """Gives back the blocks that have left its window."""

    size: int = 1

    @property
    def window(self) -> int:
        return self.size

    def max_blocks(self, num_tokens: int, num_sequences: int, max_batch_tokens: int, block_size: int) -> int:
        in_windows = num_sequences * (self.size + 2 * block_size) + max_batch_tokens
        return -(-min(num_tokens, in_windows) // block_size)


def spec_of(shapes: tuple[tuple[int, int], ...], window: int) -> AttentionSpec:
    return SlidingWindowSpec(shapes, window) if window else AttentionSpec(shapes)


class StateSpec(NamedTuple):
    """One state of a recurrent layer. It has a slot for each running sequence, whatever that one's length."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def allocate(self, num_slots: int, like: Tensor) -> Tensor:
        """A slot is zeroed when a sequence gets it. The last one is for a CUDA graph's padding."""
        tensor = like.new_empty(num_slots + 1, *self.shape, dtype=self.dtype)
        tensor[-1].zero_()
        return tensor


StateKey = tuple[str, int, int]  # "conv" or "recurrent", the layer, and which of its states of that kind
