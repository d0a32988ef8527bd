"""Lets each thread see and change the keywords with which a model calls its language model."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NoReturn

from torch import Tensor, nn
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


@contextmanager
def embedding_as(model: PreTrainedModel, change: Callable[[Tensor], Tensor] | None) -> Iterator[None]:
    """Changes what the model's embedding gives this thread."""
    if change is None:
        yield
        return
    thread = threading.get_ident()

    def hook(module: nn.Module, args: object, rows: Tensor) -> Tensor | None:
        return change(rows) if threading.get_ident() == thread and rows.dim() == 3 else None

    reader = model.get_encoder() if model.config.is_encoder_decoder else model
    with reader.get_input_embeddings().register_forward_hook(hook):
        yield


class _AtDecoder(BaseException):
    """No `except Exception` in a model can keep it."""


def at_decoder(model: PreTrainedModel, **inputs: Tensor) -> Keywords:
    """Runs the model until it calls its decoder, and returns the keywords of that call."""
    given: Keywords = {}

    def stop(keywords: Keywords) -> NoReturn:
        given.update(keywords)
        raise _AtDecoder

    with before_decoder(stop), suppress(_AtDecoder):
        model(**inputs, use_cache=False)
    return given
