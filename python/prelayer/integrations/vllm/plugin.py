"""The `vllm.general_plugins` entry point."""

import os

from prelayer._checks import show
from prelayer.integrations.vllm import internals


def register() -> bool:
    """Puts into vLLM the parts of prelayer that the user asked for. Returns whether there were any.

    Ask for the states with PRELAYER_VLLM=1, or by naming `prelayer` in VLLM_PLUGINS, and for the rotary kernel with
    PRELAYER_VLLM_ROTARY=1. vLLM calls this in each of its processes.
    """
    states = _switch("PRELAYER_VLLM", "prelayer" in os.environ.get("VLLM_PLUGINS", "").split(","))
    rotary = _switch("PRELAYER_VLLM_ROTARY", False)
    if not states and not rotary:
        return False
    if (version := internals.unknown_version()) is not None:
        internals.logger.warning(
            "prelayer's plugin knows vLLM %s, but this is %s: nothing was changed", internals.VERSION, version
        )
        return False
    if states:
        internals.check_requests()
        internals.replace_states()
    if rotary:
        internals.replace_rotary()
    return True


def _switch(name: str, default: bool) -> bool:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{name} must be 0 or 1, got {show(value)}")
    return value == "1" if value else default
