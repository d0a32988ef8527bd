"""Gives a wrapped M-RoPE model the positions at which PEFT trains a soft prompt.

PEFT hands its model embeddings and no ids. The model then cannot find the media, and numbers all tokens as text.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from prelayer._torch import outside_graphs
from prelayer.positions.build import position_ids
from prelayer.positions.inputs.processor import GRID_KEYS


def hook_positions(model: nn.Module, is_virtual: Callable[[Tensor], Tensor]) -> list[Any]:
    """Returns the hooks' handles. `is_virtual` gives a mask like the ids. Positions that a caller passes are kept."""

    def before(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        ids = args[0] if args else kwargs.get("input_ids")
        if ids is None or kwargs.get("position_ids") is not None or all(kwargs.get(key) is None for key in GRID_KEYS):
            return None
        return args, _with_positions(module, ids, is_virtual(ids), kwargs)

    owners = (module for module in model.modules() if hasattr(module, "get_rope_index"))
    return [module.register_forward_pre_hook(before, with_kwargs=True) for module in owners]


@outside_graphs
def _with_positions(module: Any, ids: Tensor, is_virtual: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    has_adapter = is_virtual.any(1, keepdim=True)
    if not has_adapter.any():
        return kwargs
    positions, deltas = position_ids(module.config, **{**kwargs, "input_ids": ids.masked_fill(is_virtual, 0)})
    mask = kwargs.get("attention_mask")
    indices = (torch.ones_like(ids) if mask is None else mask != 0).cumsum(1).sub(1).clamp(min=0)
    module.rope_deltas = deltas.masked_fill(has_adapter, 0)  # from which the model numbers the tokens of later steps
    return {**kwargs, "position_ids": torch.where(has_adapter, indices, positions)}
