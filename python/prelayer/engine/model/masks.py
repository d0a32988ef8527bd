"""Finds out which tokens a model wants to see which, from the masks that it asks transformers for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from prelayer.engine.attention import attend

NAME = "prelayer_probe"

_ASKED: ContextVar[list[tuple[Tensor, int | None]]] = ContextVar("masks")


@contextmanager
def watching_masks() -> Iterator[list[tuple[Tensor, int | None]]]:
    """Under NAME, each mask that is asked for: its stand-in, and its window. 0 is causal, and None anything else."""
    token = _ASKED.set([])
    try:
        yield _ASKED.get()
    finally:
        _ASKED.reset(token)


def _stand_in(
    q_length: int,
    mask_function: Callable[..., Tensor],
    local_size: int | None = None,
    device: torch.device | str = "cpu",
    **_: object,
) -> Tensor:
    """Asks the mask about neighbours and its window's edge only, so a long prompt costs no square."""
    zero, index = torch.zeros(1, dtype=torch.int64, device=device), torch.arange(q_length, device=device)

    def sees(query: Tensor, key: Tensor) -> Tensor:
        return mask_function(zero, zero, query, key)

    fits = not sees(index[:-1], index[1:]).any() and (local_size == 1 or sees(index[1:], index[:-1]).all())
    if fits and local_size and q_length < local_size:
        fits = bool(sees(zero + local_size, zero + 1)) and not sees(zero + local_size, zero)
    mask = torch.ones((), dtype=torch.bool, device=device).expand(1, 1, q_length, q_length)
    _ASKED.get().append((mask, (local_size or 0) if fits else None))
    return mask


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, _stand_in)
