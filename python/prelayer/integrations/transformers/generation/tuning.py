"""Faster forms of a model's parts, for the length of a job. A part gets one only if it gives what its own does."""

import functools
import inspect
import types
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from prelayer._torch import forward_hooks
from prelayer.integrations.transformers import MODEL_TYPES, is_patched, patch, unpatch
from prelayer.integrations.transformers.generation import internals, kernels
from prelayer.integrations.transformers.patching.classes import unpatched_class, with_global
from prelayer.models.tower import is_tower
from prelayer.rotary.module import Rotary

_TOWER_ATTENTION = "prelayer_flash"  # a tower makes one call for all its pictures if the name has "flash" in it
_TOWER_ROTATION = "apply_rotary_pos_emb_vision"

Forwards = Iterator[tuple[nn.Module, Callable[..., Any]]]


@contextmanager
def tuned(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        if model.config.model_type in MODEL_TYPES and not is_patched(model):
            with suppress(ValueError):  # a model that `patch` refuses keeps its own rotation
                stack.callback(unpatch, patch(model))
        norms = dict(_norms(model))
        forwards = [*_norms_in_rotation(model, norms), *norms.items()]
        tower: Any = getattr(model.base_model, "visual", None)
        if hasattr(tower, "config") and is_tower(fields := tower.config.to_dict()):
            rope = Rotary.from_config(fields, device=model.device)
            forwards += [*_patch_products(tower), *_tower_rotation(tower, rope)]
            if kernels.runs_flash(next(tower.parameters())) and kernels.fits_flash(rope.head_size):
                stack.enter_context(internals.attending_with(_TOWER_ATTENTION, tower))
        _replace(stack, iter(forwards))
        yield


@contextmanager
def compiled(model: Any) -> Iterator[None]:
    """Compiles the feed-forward blocks. All layers share the one graph, and attention stays outside it."""
    blocks = [
        module for name, module in model.get_decoder().named_modules() if name.endswith((".mlp", ".feed_forward"))
    ]
    with ExitStack() as stack:
        _replace(stack, ((block, torch.compile(block.forward, dynamic=True)) for block in blocks))
        yield


def _replace(stack: ExitStack, forwards: Forwards) -> None:
    for module, forward in forwards:
        if "forward" not in vars(module):  # or other code has replaced it already
            stack.enter_context(internals.replaced(module, "forward", forward))


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    tolerance = max(1e-5, 2 * torch.finfo(theirs.dtype).eps)
    return ours.shape == theirs.shape and ours.dtype == theirs.dtype and ours.allclose(theirs, tolerance, tolerance)


def _wave(*shape: int, like: Tensor) -> Tensor:
    """Values for a probe, with a mean that is not zero. They leave torch's random numbers alone."""
    return (torch.arange(torch.Size(shape).numel(), device=like.device).sin() + 0.5).view(shape).to(like.dtype)


def _norms(model: nn.Module) -> Forwards:
    """transformers' RMSNorm is six kernels, and torch's is one."""
    fits: dict[type, bool] = {}
    for module in model.modules():
        weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
        if type(module).__name__.endswith("RMSNorm") and isinstance(weight, Tensor) and weight.dim() == 1 and eps:
            forward = functools.partial(_rms_norm, module)
            if type(module) not in fits:
                rows = _wave(2, len(weight), like=weight)
                fits[type(module)] = _agree(forward(rows), module.forward(rows))
            if fits[type(module)]:
                yield module, forward


def _rms_norm(norm: Any, x: Tensor, *more: Any, **options: Any) -> Tensor:
    weight = norm.weight
    if more or options or x.dtype != weight.dtype:
        return type(norm).forward(norm, x, *more, **options)  # type: ignore[no-any-return]
    return functional.rms_norm(x, weight.shape, weight, norm.variance_epsilon)


def _norms_in_rotation(model: Any, plain_norms: Container[nn.Module]) -> Forwards:
    """In a patched attention, the rotation's launch also norms the heads of q and k."""
    for module in model.get_decoder().modules():
        own: Any = unpatched_class(module)
        norms: tuple[Any, Any] = getattr(module, "q_norm", None), getattr(module, "k_norm", None)
        if own is not None and all(norm in plain_norms for norm in norms):
            parts = module, *norms, module.q_proj, module.k_proj
            if not any(forward_hooks(part) or "forward" in vars(part) for part in parts):
                rotate_ = functools.partial(_norm_and_rotate_, *norms)
                yield module, types.MethodType(with_global(own.forward, "apply_rotary_pos_emb", rotate_), module)
                yield from ((norm, lambda x: x) for norm in norms)


def _norm_and_rotate_(q_norm: Any, k_norm: Any, q: Tensor, k: Tensor, positions: Tensor, rope: Any) -> Any:
    rope.rotate_(positions, q, k, q_norm.weight, k_norm.weight, q_norm.variance_epsilon, heads_first=True)
    return q, k


def _patch_products(tower: nn.Module) -> Forwards:
    """A convolution whose kernel covers its whole input is a matrix product, which is many times as fast."""
    for module in tower.modules():
        if type(module) is nn.Conv3d and module.groups == 1 and not any(module.padding):
            yield module, functools.partial(_convolve, module)


def _convolve(conv: nn.Conv3d, x: Tensor) -> Tensor:
    if x.shape[2:] != conv.kernel_size:
        return nn.Conv3d.forward(conv, x)
    return functional.linear(x.flatten(1), conv.weight.flatten(1), conv.bias)[..., None, None, None]


def _tower_rotation(tower: Any, rope: Rotary) -> Forwards:
    """The tower's (cos, sin) become (row and column, the same again), which only the rotation reads."""
    embedding, attentions = tower.rotary_emb, [block.attn for block in tower.blocks]
    own = type(attentions[0]).forward
    if any("forward" in vars(module) for module in (embedding, *attentions)):
        return

    def rotate_(q: Tensor, k: Tensor, positions: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        rope.rotate_(positions.T, q, k, heads_first=False)
        return q, k

    try:
        forward = with_global(own, _TOWER_ROTATION, rotate_)
    except ValueError:  # other code has replaced it
        return
    q, positions = _wave(3, 2, rope.head_size, like=embedding.inv_freq), rope.axes.new_tensor([[0, 1], [3, 2], [1, 3]])
    theirs = inspect.unwrap(own).__globals__[_TOWER_ROTATION](q, q, *embedding(q, positions))[0]
    if _agree(rotate_(q.clone(), q.clone(), positions, positions)[0], theirs):
        yield embedding, lambda x, position_ids: (position_ids, position_ids)
        yield from ((module, types.MethodType(forward, module)) for module in attentions)


def _attend_in_tower(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *, cu_seq_lens_q: Tensor, max_length_q: int, **options: Any
) -> tuple[Tensor, None]:
    q, k, v = (t[0].transpose(0, 1) for t in (q, k, v))
    starts, longest = (cu_seq_lens_q, cu_seq_lens_q), (max_length_q, max_length_q)
    return kernels.flash(q, k, v, starts, longest, scale=options.get("scaling"), causal=False)[None], None


AttentionInterface.register(_TOWER_ATTENTION, _attend_in_tower)
