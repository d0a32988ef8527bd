"""Embeddings and rotary positions for LLM engines, from a ragged batch in one kernel."""

from prelayer import ops
from prelayer._version import __version__
from prelayer.adapters.embeds import load_embeds
from prelayer.adapters.keys import block_keys
from prelayer.adapters.managers import LRUCacheWorkerPromptAdapterManager, WorkerPromptAdapterManager
from prelayer.adapters.model import PromptAdapterModel
from prelayer.adapters.peft import load_soft_prompt
from prelayer.adapters.schema import PromptAdapterConfig, PromptAdapterMapping, PromptAdapterRequest
from prelayer.positions.layout import Layout
from prelayer.rotary.module import Rotary
from prelayer.state.faults import BatchError
from prelayer.state.input_state import InputState
from prelayer.state.prompt_embeds import PromptEmbedsState
from prelayer.state.rope_state import RopeState, SupportsMRoPE, get_rope_state

__all__ = [
    "BatchError",
    "InputState",
    "LRUCacheWorkerPromptAdapterManager",
    "Layout",
    "PromptAdapterConfig",
    "PromptAdapterMapping",
    "PromptAdapterModel",
    "PromptAdapterRequest",
    "PromptEmbedsState",
    "RopeState",
    "Rotary",
    "SupportsMRoPE",
    "WorkerPromptAdapterManager",
    "__version__",
    "block_keys",
    "get_rope_state",
    "load_embeds",
    "load_soft_prompt",
    "ops",
]
