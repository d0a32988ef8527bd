"""The Triton back end: the kernels of csrc/cuda, over the same tables. Importing this package imports Triton.

Arguments are checked by `torch.ops.prelayer_checks`, which is the C++ back ends' code without a kernel.
"""

from collections.abc import Callable
from typing import Any

from prelayer.ops.triton_ops import rotary, step
from prelayer.ops.triton_ops.writes import writer

OPS: dict[str, Callable[..., Any]] = {
    "prepare_inputs": step.prepare_inputs,
    "prepare_positions": step.prepare_positions,
    "overlay_embeds": step.overlay_embeds,
    "prepare_mrope_positions": step.prepare_mrope_positions,
    "prepare_mrope_positions_cpu": step.prepare_mrope_positions,
    "apply_rope": rotary.apply_rope,
    "apply_rope_": rotary.apply_rope_,
    "apply_rope_qkv_": rotary.apply_rope_qkv_,
}

__all__ = ["OPS", "writer"]
