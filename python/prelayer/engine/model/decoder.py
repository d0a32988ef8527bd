"""Lets each thread see and change the keywords with which a model calls its language model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from prelayer.patching import internals

DEEPSTACK = "deepstack_visual_embeds"

Keywords = dict[str, Any]  # transformers' own

_VISITOR: ContextVar[Callable[[Keywords], None] | None] = ContextVar("visitor", default=None)


@contextmanager
def before_decoder(visit: Callable[[Keywords], None]) -> Iterator[None]:
    token = _VISITOR.set(visit)
    try:
        yield
    finally:
        _VISITOR.reset(token)


@contextmanager
def hooked(model: PreTrainedModel) -> Iterator[None]:
    """The decoder adds each deepstack level where it would. Ours have a row for every token, and so need no mask."""

    def hook(module: nn.Module, args: tuple[object, ...], given: Keywords) -> None:
        if visit := _VISITOR.get():
            visit(given)

    decoder = model.get_decoder()
    with (
        decoder.register_forward_pre_hook(hook, with_kwargs=True),
        internals.replaced(decoder, internals.ADD_DEEPSTACK, lambda x, mask, level: x + level),
    ):
        yield
