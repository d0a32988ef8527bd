"""Embeddings and rotary positions for LLM engines, from a ragged batch in one kernel."""

from prelayer import ops
from prelayer._version import __version__
from prelayer.adapters.embeds import load_embeds
from prelayer.adapters.keys import block_keys
from prelayer.adapters.managers import LRUCacheWorkerPromptAdapterManager, WorkerPromptAdapterManager
from prelayer.adapters.model import PromptAdapterModel
from prelayer.adapters.peft import load_soft_prompt
from prelayer.adapters.schema import PromptAdapterConfig, PromptAdapterMapping, PromptAdapterRequest
from prelayer.config import MODELS_CONFIG_MAP, EngineConfig, VerifyAndUpdateConfig, load_config
from prelayer.ops.faults import BatchError
from prelayer.ops.merge import merge_embeds
from prelayer.positions.build import build_layout, place_media, position_ids, sequence_boundaries
from prelayer.positions.layout import Layout
from prelayer.positions.media import Media
from prelayer.positions.towers import tower_positions
from prelayer.registry.family import Family
from prelayer.registry.table import known_families, register_family
from prelayer.rotary.module import Rotary
from prelayer.state.input_state import InputState
from prelayer.state.prompt_embeds import PromptEmbedsState
from prelayer.state.rope_state import RopeState, SupportsMRoPE, get_rope_state

__all__ = [
    "MODELS_CONFIG_MAP",
    "BatchError",
    "EngineConfig",
    "Family",
    "InputState",
    "LRUCacheWorkerPromptAdapterManager",
    "Layout",
    "Media",
    "PromptAdapterConfig",
    "PromptAdapterMapping",
    "PromptAdapterModel",
    "PromptAdapterRequest",
    "PromptEmbedsState",
    "RopeState",
    "Rotary",
    "SupportsMRoPE",
    "VerifyAndUpdateConfig",
    "WorkerPromptAdapterManager",
    "__version__",
    "block_keys",
    "build_layout",
    "get_rope_state",
    "known_families",
    "load_config",
    "load_embeds",
    "load_soft_prompt",
    "merge_embeds",
    "ops",
    "place_media",
    "position_ids",
    "register_family",
    "sequence_boundaries",
    "tower_positions",
]
