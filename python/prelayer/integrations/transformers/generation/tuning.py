"""Faster forms of a model's parts, for the length of a job. A part gets one only if it gives what its own does."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prelayer.integrations.transformers.generation import fused
from prelayer.integrations.transformers.generation.blocks import faster_forward
from prelayer.patching import internals, is_patched, patch, unpatch
from prelayer.patching.classes import is_just, unpatched_class
from prelayer.patching.stand_ins import wave

Forwards = Iterator[tuple[nn.Module, Callable[..., Any]]]


@contextmanager
def tuned(model: Any, fuses: bool, will_compile: bool) -> Iterator[None]:
    """`fuses` needs a GPU and Triton."""
    with ExitStack() as stack:
        if not is_patched(model):
            with suppress(ValueError):  # a model that `patch` refuses keeps its own rotation
                stack.callback(unpatch, patch(model))
        _replace(stack, _norms(model, fuses))
        if fuses:
            _replace(stack, _fused(model, set(_compilable(model) if will_compile else ())))
        yield


@contextmanager
def compiled(model: Any) -> Iterator[None]:
    """Compiles the feed-forward blocks. All layers share the one graph, and attention stays outside it."""
    with ExitStack() as stack:
        _replace(stack, ((block, torch.compile(block.forward, dynamic=True)) for block in _compilable(model)))
        yield


def _compilable(model: Any) -> list[nn.Module]:
    return [module for name, module in model.get_decoder().named_modules() if name.endswith((".mlp", ".feed_forward"))]


def _replace(stack: ExitStack, forwards: Forwards) -> None:
    for module, forward in forwards:
        if "forward" not in vars(module):  # or other code has replaced it already
            stack.enter_context(internals.replaced(module, "forward", forward))


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    tolerance = max(1e-5, 2 * torch.finfo(theirs.dtype).eps)
    return ours.shape == theirs.shape and ours.dtype == theirs.dtype and ours.allclose(theirs, tolerance, tolerance)


def _norms(model: nn.Module, fuses: bool) -> Forwards:
    """transformers' RMSNorm is six kernels, and ours or torch's is one."""
    fits: dict[type, bool] = {}
    for module in model.modules():
        if unpatched_class(module):  # the rotation's launch does its work
            continue
        if not type(module).__name__.endswith("RMSNorm") or not is_just(module, type(module)):
            continue
        weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
        if isinstance(weight, Tensor) and weight.dim() == 1 and eps:
            forward = functools.partial(_rms_norm, module, fuses)
            if type(module) not in fits:
                rows = wave(2, len(weight)).to(weight)
                fits[type(module)] = _agree(forward(rows), module.forward(rows))
            if fits[type(module)]:
                yield module, forward


def _rms_norm(norm: Any, fuses: bool, x: Tensor, *more: Any, **options: Any) -> Tensor:
    weight = norm.weight
    if more or options or x.dtype != weight.dtype:
        return type(norm).forward(norm, x, *more, **options)  # type: ignore[no-any-return]
    out = fused.norm(x, weight, None, norm.variance_epsilon) if fuses else None
    return functional.rms_norm(x, weight.shape, weight, norm.variance_epsilon) if out is None else out


def _fused(model: nn.Module, left_out: set[nn.Module]) -> Forwards:
    for module in model.modules():
        if is_just(module, nn.LayerNorm) and module.bias is not None:
            yield module, functools.partial(_layer_norm, module)
        elif module not in left_out and (forward := faster_forward(module)):
            yield module, forward


def _layer_norm(norm: Any, input: Tensor) -> Tensor:
    out = fused.norm(input, norm.weight, norm.bias, norm.eps)
    return nn.LayerNorm.forward(norm, input) if out is None else out
