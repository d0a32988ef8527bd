"""The `vllm.general_plugins` entry point."""

import importlib
import os
from types import ModuleType
from typing import Any

from prelayer._checks import show
from prelayer._version import __version__
from prelayer.integrations.vllm import internals, penalties
from prelayer.integrations.vllm.checks import check_requests
from prelayer.integrations.vllm.fused import attention_layer
from prelayer.integrations.vllm.internals import logger
from prelayer.integrations.vllm.on_import import when_imported
from prelayer.integrations.vllm.rotary import rotary_layer
from prelayer.integrations.vllm.states import CpuRopeState, GpuRopeState, RunnerPromptEmbedsState

_STATES: dict[str, tuple[str, type]] = {
    "vllm.v1.worker.gpu.mm.rope": ("RopeState", GpuRopeState),
    "vllm.v1.worker.gpu.model_states.default": ("PromptEmbedsState", RunnerPromptEmbedsState),
    "vllm.v1.worker.cpu.rope": ("RopeState", CpuRopeState),
}


def register() -> bool:
    """Puts into vLLM the parts of prelayer that the user asked for. Returns whether there were any.

    Ask for the states with PRELAYER_VLLM=1, or by naming `prelayer` in VLLM_PLUGINS, and for the rotary kernel with
    PRELAYER_VLLM_ROTARY=1. `prelayer serve` asks for what its soft prompts need. vLLM calls this in each of its
    processes. On a vLLM that lacks what they need, it changes nothing and raises ImportError.
    """
    states = _switch("PRELAYER_VLLM", "prelayer" in os.environ.get("VLLM_PLUGINS", "").split(","))
    rotary = _switch("PRELAYER_VLLM_ROTARY", False)
    if is_serving := penalties.SERVING in os.environ:
        penalties.spare_placeholders()
    if not states and not rotary:
        return is_serving
    needs = (internals.CHECKS + internals.STATES if states else ()) + (internals.ROTARY if rotary else ())
    internals.require_names(needs, "prelayer's plugin")
    if states:
        check_requests()
        _replace_states()
        if os.environ.get("VLLM_USE_RUST_FRONTEND") == "1":
            logger.warning("prelayer checks prompts with embeddings in vLLM's Python front end, not in the Rust one")
    if rotary:
        _replace_rotary()
    return True


def _switch(name: str, default: bool) -> bool:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{name} must be 0 or 1, got {show(value)}")
    return value == "1" if value else default


def _replace_states() -> None:
    def replace(module: ModuleType) -> None:
        name, replacement = _STATES[module.__name__]
        if getattr(module, name) is not replacement:
            setattr(module, name, replacement)
            logger.info("prelayer replaced %s.%s", module.__name__, name)

    for name in _STATES:
        when_imported(name, replace)


def _replace_rotary() -> None:
    def replace(module: Any) -> None:
        ops = importlib.import_module("vllm.model_executor.custom_op")
        if not hasattr(ops.op_registry_oot.get("MRotaryEmbedding"), "by_prelayer"):
            layer = ops.CustomOp.register_oot(rotary_layer(module.MRotaryEmbedding), name="MRotaryEmbedding")
            layer.by_prelayer = True
            logger.info("prelayer replaced %s.MRotaryEmbedding", module.__name__)

    def fuse(module: Any) -> None:
        if not hasattr(module.Qwen3Attention, "by_prelayer"):
            module.Qwen3Attention = attention_layer(module.Qwen3Attention)
            module.Qwen3Attention.by_prelayer = True

    # vLLM keys its compiled graphs by these. Without ours, it would reuse a graph that has the other kernel.
    importlib.import_module("vllm.envs").environment_variables["PRELAYER_VLLM_ROTARY"] = lambda: __version__
    when_imported("vllm.model_executor.layers.rotary_embedding.mrope", replace)
    when_imported("vllm.model_executor.models.qwen3", fuse)
