"""Faster forms of a model's parts. A part gets one only if it gives what its own does."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from prelayer.engine.model import kernels
from prelayer.engine.model.mlp import faster_forward
from prelayer.patching.classes import is_just, unpatched_class
from prelayer.patching.stand_ins import wave

Forward = Callable[..., Tensor]
Forwards = dict[nn.Module, Forward]


def faster_forwards(model: PreTrainedModel, fuses: bool) -> Forwards:
    """`fuses` needs a GPU and Triton."""
    return _unreplaced([*_norms(model, fuses), *(_fused(model) if fuses else ())])


def compiled_forwards(model: PreTrainedModel) -> Forwards:
    """Of the feed-forward blocks. All layers share the one graph, and attention stays outside it."""
    blocks = (part for name, part in model.get_decoder().named_modules() if name.endswith((".mlp", ".feed_forward")))
    return _unreplaced([(block, torch.compile(block.forward, dynamic=True)) for block in blocks])


def _unreplaced(forwards: list[tuple[nn.Module, Forward]]) -> Forwards:
    return {module: forward for module, forward in forwards if "forward" not in vars(module)}


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    tolerance = max(1e-5, 2 * torch.finfo(theirs.dtype).eps)
    return ours.shape == theirs.shape and ours.dtype == theirs.dtype and ours.allclose(theirs, tolerance, tolerance)


def _norms(model: nn.Module, fuses: bool) -> Iterator[tuple[nn.Module, Forward]]:
    """transformers' RMSNorm is six kernels, and ours or torch's is one."""
    fits: dict[type, bool] = {}
    for module in model.modules():
        if unpatched_class(module):  # the rotation's launch does its work
            continue
        if not type(module).__name__.endswith("RMSNorm") or not is_just(module, type(module)):
            continue
        weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
        if isinstance(weight, Tensor) and weight.dim() == 1 and eps:
            forward = functools.partial(_rms_norm, module, weight, eps, fuses)
            if type(module) not in fits:
                rows = wave(2, len(weight)).to(weight)
                fits[type(module)] = _agree(forward(rows), module.forward(rows))
            if fits[type(module)]:
                yield module, forward


def _rms_norm(
    norm: nn.Module, weight: Tensor, eps: float, fuses: bool, x: Tensor, *more: object, **options: object
) -> Tensor:
    if more or options or x.dtype != weight.dtype:
        return type(norm).forward(norm, x, *more, **options)  # type: ignore[no-any-return]
    out = kernels.norm(x, weight, None, eps) if fuses else None
    return functional.rms_norm(x, weight.shape, weight, eps) if out is None else out


def _fused(model: nn.Module) -> Iterator[tuple[nn.Module, Forward]]:
    for module in model.modules():
        if isinstance(module, nn.LayerNorm) and is_just(module, nn.LayerNorm) and module.bias is not None:
            yield module, functools.partial(_layer_norm, module)
        elif forward := faster_forward(module):
            yield module, forward


def _layer_norm(norm: nn.LayerNorm, input: Tensor) -> Tensor:
    out = kernels.norm(input, norm.weight, norm.bias, norm.eps)
    return nn.LayerNorm.forward(norm, input) if out is None else out
