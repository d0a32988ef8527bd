"""Moves one transformers model onto prelayer's position builder, media merge and rotary op."""

from prelayer.patching import is_patched, patch, repatch, unpatch
from prelayer.patching.model_types import MODEL_TYPES

__all__ = ["MODEL_TYPES", "is_patched", "patch", "repatch", "unpatch"]

repatch.__module__ = __name__  # where pickles look for it
